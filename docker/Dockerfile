# Build from the repository root: docker build -f docker/Dockerfile -t tidemill .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY models models
COPY stream stream
COPY replay_data replay_data
RUN python -m venv /opt/tidemill && /opt/tidemill/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/tidemill /opt/tidemill
COPY replay_data /opt/tidemill/replay_data
RUN useradd --uid 10001 --no-create-home tidemill && install -d -o tidemill -g tidemill /data
# The kernel cache is on the volume, so that only the first start compiles.
ENV PATH=/opt/tidemill/bin:$PATH NUMBA_CACHE_DIR=/data/.kernels
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8455
ENTRYPOINT ["tidemill"]
CMD ["--help"]
