FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin pgsqueal

FROM debian:bookworm-slim
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/pgsqueal
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/pgsqueal /usr/local/bin/pgsqueal
USER 65532:65532
ENV PGSQUEAL_CONFIG=/etc/pgsqueal/config.toml
VOLUME /var/lib/pgsqueal
EXPOSE 9470
ENTRYPOINT ["/usr/local/bin/pgsqueal"]
CMD ["run"]
