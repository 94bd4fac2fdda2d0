# Built by build.sh, from the repository's root. The GPU images get cuBLAS and cuDNN from their
# lock files and the driver from the host, so all variants share this base.
FROM python:3.13.18-slim-trixie@sha256:e48f59cdba69a3cbd9ed2cf0f348d90d45a8d350d98134cf1070bc106ee9ed90 AS base

FROM base AS installed
ARG VARIANT
COPY . /source
RUN /source/deploy/build-docker/install.sh "$VARIANT" /app

FROM base
COPY --from=installed /app /app
WORKDIR /app
ENV PATH=/app/bin:$PATH
ENV ONNX_SERVER_CONFIG_PRIORITY=env
ENV ONNX_SERVER_HOST=0.0.0.0
ENV ONNXJIT_CACHE_DIR=/app/cache
HEALTHCHECK --interval=30s --timeout=10s --start-period=5m CMD ["/app/bin/python", "-I", "/app/bin/health_check.py"]
# The container's arguments come after `--`, and so may replace these flags.
ENTRYPOINT ["/app/bin/onnxruntime_server", "--model-dir=models", "--log-file=logs/app.log", "--access-log-file=logs/access.log", "--tcp-port=6432", "--http-port=80", "--"]
