FROM rust:1.100-bookworm AS build
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/build/target \
    cargo install --locked --profile dist --features cluster --path . --root /out

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 lakesnap \
    && install --directory --owner lakesnap /project
COPY --from=build /out/bin/lakesnap /usr/local/bin/lakesnap
USER 1000
WORKDIR /project
ENTRYPOINT ["lakesnap"]
CMD ["--help"]
