//! How the processes of a cluster connect to one another, and keep all others out: a token on each call, over TLS.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use ballista_core::extension::EndpointOverrideFn;
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_endpoint};
use tonic::service::Routes;
use tonic::transport::server::{Router, TcpConnectInfo, TlsConnectInfo};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Server, ServerTlsConfig};

use super::cause;
use super::token::Token;
use crate::model::{Endpoint, Error, Result, Tls};

#[derive(Clone)]
pub struct Access {
    token: Token,
    /// Present if this process calls others over TLS.
    authority: Option<Certificate>,
    /// Present if it serves over TLS.
    identity: Option<Identity>,
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::config(format!("`{flag}`: cannot read {}: {error}", path.display())))
}

impl Access {
    /// For a process that listens at `bind`, calls a `scheduler`, or both.
    pub fn new(tls: &Tls, bind: Option<SocketAddr>, scheduler: Option<&Endpoint>) -> Result<Self> {
        let is_local = bind.is_none_or(|bind| bind.ip().is_loopback()) && scheduler.is_none_or(Endpoint::is_loopback);
        let token = Token::find(is_local)?;
        let flags: [(&str, &Option<PathBuf>, bool); 3] = [
            ("--tls-cert", &tls.cert, bind.is_some()),
            ("--tls-key", &tls.key, bind.is_some()),
            ("--tls-ca", &tls.ca, scheduler.is_some()),
        ];
        let needs_tls = !(is_local || tls.is_off) || flags.iter().any(|(_, path, _)| path.is_some());
        let missing: Vec<_> = flags
            .iter()
            .filter(|(_, path, is_used)| needs_tls && *is_used && path.is_none())
            .map(|(flag, ..)| format!("`{flag}`"))
            .collect();
        if !missing.is_empty() {
            let cause = if is_local { "TLS is set up in part" } else { "a cluster that is not on loopback needs TLS" };
            let missing = missing.join(" and ");
            return Err(Error::config(cause)
                .hint(format_args!("pass {missing}, or only `--no-tls` on a network that encrypts by itself")));
        }
        // The libraries link two providers, between which rustls will not choose.
        _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let [cert, key, ca] = flags.map(|(flag, path, _)| path.as_deref().map(|path| read(flag, path)).transpose());
        let identity = cert?.zip(key?).map(|(cert, key)| Identity::from_pem(cert, key));
        Ok(Self { token, authority: ca?.map(Certificate::from_pem), identity })
    }

    /// Makes a connection that Ballista has prepared one that the others accept.
    pub fn securing(&self) -> EndpointOverrideFn {
        let Self { token, authority, .. } = self.clone();
        Arc::new(move |mut endpoint| {
            if let Some(authority) = &authority {
                // Ballista spells the scheduler's address with `http`, which an endpoint cannot change.
                let address = endpoint.uri().authority().ok_or("the address has no host")?;
                let host = address.host().trim_matches(['[', ']']);
                let tls = ClientTlsConfig::new().ca_certificate(authority.clone()).domain_name(host);
                endpoint =
                    create_grpc_client_endpoint(format!("https://{address}"), Some(&GrpcClientConfig::default()))?
                        .tls_config(tls)?;
            }
            Ok(endpoint.user_agent(token.user_agent())?)
        })
    }

    /// A server of these `routes` that answers nobody who lacks the token.
    pub fn guard(&self, mut server: Server, routes: axum::Router) -> Result<Router> {
        if let Some(identity) = &self.identity {
            server = server.tls_config(ServerTlsConfig::new().identity(identity.clone())).map_err(|error| {
                Error::config(format!(
                    "`--tls-cert` and `--tls-key` are not a certificate and its key: {}",
                    cause(&error)
                ))
                .hint("both are PEM files")
            })?;
        }
        let routes = routes.layer(middleware::from_fn_with_state(self.token.clone(), admit));
        Ok(server.add_routes(Routes::from(routes)))
    }
}

async fn admit(State(token): State<Token>, mut request: Request, next: Next) -> Response {
    if !token.is_in(request.headers()) {
        let mut refusal = tonic::Status::unauthenticated("the call lacks this cluster's token").into_http();
        *refusal.status_mut() = http::StatusCode::UNAUTHORIZED;
        return refusal;
    }
    // Ballista looks for the caller's address where axum's own server would put it.
    let extensions = request.extensions_mut();
    let over_tls = extensions.get::<TlsConnectInfo<TcpConnectInfo>>().map(TlsConnectInfo::get_ref);
    if let Some(caller) = over_tls.or(extensions.get()).and_then(TcpConnectInfo::remote_addr) {
        extensions.insert(ConnectInfo(caller));
    }
    next.run(request).await
}
