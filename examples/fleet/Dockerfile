FROM python:3.13-slim
COPY pyproject.toml README.md /source/
COPY hercules_trio /source/hercules_trio
RUN pip install --no-cache-dir "/source[postgres,temporal]"
COPY examples/fleet/compose.toml /agent/hercules.toml
WORKDIR /agent
USER nobody
ENTRYPOINT ["hercules-trio"]
CMD ["worker"]
