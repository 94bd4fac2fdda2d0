site_name: onnxjit
site_dir: build/manual
use_directory_urls: false  # So that the built pages also open from a disk.

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another site.
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Tutorial: tutorial.md
  - benchmarks.md
  - Guides:
      - guide/python.md
      - guide/from-onnxruntime.md
      - guide/cli.md
      - guide/server.md
      - guide/disk-cache.md
      - guide/deployment.md
      - guide/ray.md
      - guide/gpu.md
      - guide/extending.md
  - Reference:
      - reference/api.md
      - reference/ir.md
      - reference/options.md
      - reference/server.md
      - reference/operators.md
      - reference/numerics.md
      - reference/limits.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/walkthrough.md
      - internals/kernels.md
      - internals/runtime.md
      - internals/cuda.md
      - internals/where-changes-go.md
      - internals/adding-an-operator.md
      - internals/debugging.md
      - internals/testing.md
      - internals/comparing-ir.md
      - internals/new-onnx-release.md
      - internals/releasing.md
