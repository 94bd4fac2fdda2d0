"""What goes into the images and the Kubernetes manifest."""

import re
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import onnxjit
from onnxjit.serve.config import read_config
from onnxjit.serve.routes import HEALTH_PATHS
from onnxjit.serve.transport.messages import segments_of
from tests.support import ROOT

FOLDER = ROOT / "deploy/build-docker"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def pins(path):
    found = re.findall(r"^([\w.-]+)==([^\s;]+)", path.read_text(), re.MULTILINE)
    return {canonicalize_name(name): version for name, version in found}


def needs(texts):
    for need in map(Requirement, texts):
        if need.name != "onnxjit":
            yield need
        for extra in need.extras if need.name == "onnxjit" else ():
            yield from needs(PROJECT["project"]["optional-dependencies"][extra])


def unmet(texts, versions):
    found = ((need, versions.get(canonicalize_name(need.name))) for need in needs(texts))
    return [str(need) for need, version in found if not (version and version in need.specifier)]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("locks/*")), ids=lambda path: path.stem)
def test_a_lock_holds_only_exact_versions_with_checksums(path):
    entry = r"[\w.-]+==[\w.]+( \\\n +--hash=sha256:[0-9a-f]{64})+\n"
    assert re.fullmatch(rf"(-r cpu.txt\n)?({entry})+", path.read_text())


@pytest.mark.parametrize("variant", ["cpu", "cuda12", "cuda13"])
def test_the_locks_meet_the_packages_needs(variant):
    """If not, run lock.sh."""
    extras = "images,server" + f",{variant}" * (variant != "cpu")
    locked = pins(FOLDER / "locks/cpu.txt") | pins(FOLDER / f"locks/{variant}.txt")
    assert unmet([*PROJECT["project"]["dependencies"], f"onnxjit[{extras}]"], locked) == []
    assert unmet(PROJECT["build-system"]["requires"], pins(FOLDER / "locks/build.txt")) == []


def test_the_images_hold_the_versions_that_are_tested():
    assert pins(FOLDER / "locks/cpu.txt").items() <= pins(ROOT / "requirements-dev.txt").items()


def test_the_dockerfile_fetches_only_its_pinned_base():
    text = (FOLDER / "Dockerfile").read_text()
    [base] = set(re.findall(r"^FROM (\S+)", text, re.MULTILINE)) - {"base"}
    assert re.fullmatch(r".+@sha256:[0-9a-f]{64}", base)
    assert re.findall(r"^(?:RUN|ADD) (\S+)", text, re.MULTILINE) == [
        "/source/deploy/build-docker/install.sh"
    ]


@pytest.mark.parametrize("variant, status, calls", [("cpu", 1, 1), ("cuda11", 2, 0)])
def test_an_install_that_fails_has_no_fallback(variant, status, calls, tmp_path):
    # Its environments have a Python whose every call fails, as pip's does for a wrong checksum.
    (tmp_path / "python3").write_text('#!/bin/sh\nmkdir -p "$3/bin"; cp failing "$3/bin/python"\n')
    (tmp_path / "failing").write_text('#!/bin/sh\necho "$*"; exit 1\n')
    for name in ("python3", "failing"):
        (tmp_path / name).chmod(0o700)
    done = subprocess.run(
        [FOLDER / "install.sh", variant, tmp_path / "app"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, len(done.stdout.splitlines())) == (status, calls)
    assert done.stdout.count("--require-hashes --only-binary :all:") == calls


def test_the_changelog_has_this_version():
    assert f"\n## {onnxjit.__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_manifest_agrees_with_the_server(tmp_path):
    manifest = (ROOT / "deploy/kubernetes/onnxjit.yaml").read_text()
    deployment, service, _ = yaml.safe_load_all(manifest.replace("/app/models", str(tmp_path)))
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["command"][0].removeprefix("/app/bin/") in PROJECT["project"]["scripts"]
    variables = {each["name"]: each.get("value", "secret") for each in container["env"]}
    config = read_config("", container["args"], variables, takes_files=False)
    assert (config.api_key, config.warnings) == ("secret", ())
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {"http": config.http_port, "grpc": config.grpc_port}
    assert [each["targetPort"] for each in service["spec"]["ports"]] == list(ports)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        # These need no key.
        assert segments_of(container[probe]["httpGet"]["path"]) in HEALTH_PATHS
    pause = float(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + config.max_shutdown_seconds
