# From the root of the checkout: docker build -f deploy/kubernetes/Dockerfile -t moesaic .
# This image has never been built.
FROM python:3.12-slim

# The compiler stays in the image, because Triton needs it at run time. KubeRay's probes use wget, and RoCE needs the
# verbs libraries. CUDA's libraries come with torch, and the GPU driver comes from the node.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir torch==2.13.0 'ray[default]==2.61.0'
COPY pyproject.toml CMakeLists.txt README.md /src/
COPY cluster /src/cluster
COPY protos /src/protos
COPY router /src/router
COPY workers /src/workers
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 moesaic && install -d -o moesaic /models
USER 1000
ENV HF_HOME=/models XDG_CACHE_HOME=/models/.cache RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0
# GKE mounts the node's GPU driver here, but does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
EXPOSE 50051 8000
HEALTHCHECK --start-period=30m CMD ["wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8000/health"]
CMD ["moesaic", "serve", "--set", "router.host=0.0.0.0"]
