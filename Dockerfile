# CUDA:  docker build -t tokenwell .
# CPU:   docker build -t tokenwell --build-arg TORCH_INDEX=<URL of PyTorch's CPU wheels> .
#
# torch's default wheels bring their own CUDA libraries, so one base image serves both.

FROM python:3.11-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim-bookworm
# Triton builds its launchers when they are first used.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# OpenShift runs an image as any user, but always in group 0.
RUN useradd --create-home --uid 1000 tokenwell && install -d -o tokenwell -g 0 -m 2775 /cache
ENV PATH=/opt/venv/bin:$PATH

# torch takes 5 GB. It has a layer of its own, which a change to Tokenwell leaves as it is.
ARG TORCH_INDEX=""
COPY constraints.txt /opt/
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir -c /opt/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY --from=build /wheels /opt/wheels
RUN pip install --no-cache-dir -c /opt/constraints.txt /opt/wheels/*.whl \
    && python -I -c "from worker.kernels.library import library_path; assert library_path()"

ENV HF_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton \
    TOKENWELL_HOST=0.0.0.0 \
    TOKENWELL_PORT=10000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/tokenwell
VOLUME /cache
EXPOSE 10000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(f'http://127.0.0.1:{os.environ[\"TOKENWELL_PORT\"]}/health', timeout=8)"]
ENTRYPOINT ["tokenwell"]
