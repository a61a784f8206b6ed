FROM python:3.13-slim AS build
COPY pyproject.toml hatch_build.py README.md /src/
COPY client /src/client
COPY server /src/server
ARG BATCHWIRE_PACKAGES=
RUN python -m venv /opt/batchwire \
    && /opt/batchwire/bin/pip install --no-cache-dir \
        "/src[server,heic,hub,parquet,text,tiff]" $BATCHWIRE_PACKAGES \
    && /opt/batchwire/bin/python -c "import batchwire_server.kernels.library"

FROM python:3.13-slim
COPY --from=build /opt/batchwire /opt/batchwire
# A new volume takes this mode, so that any user can keep its keys there.
RUN mkdir -m 1777 /state
ENV PATH=/opt/batchwire/bin:$PATH
ENV BATCHWIRE_STATE=/state
# The user has no entry in /etc/passwd, and only the volume is both writable and kept.
ENV USER=batchwire
ENV HOME=/state
ENV HF_HOME=/state/huggingface
USER 10001:10001
EXPOSE 50051 51051
CMD ["batchwire-server", "serve", "--root", "/data", "--listen", "0.0.0.0:50051", "--health", "127.0.0.1:50052"]
