//! The address of a cluster's scheduler, and how the connections within a cluster are encrypted.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

pub const CLUSTER_TOKEN_VARIABLE: &str = "LAKESNAP_CLUSTER_TOKEN";

/// Paths of PEM files. The default is for a cluster on loopback.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tls {
    /// A server's own certificate.
    pub cert: Option<PathBuf>,
    /// That certificate's private key.
    pub key: Option<PathBuf>,
    /// The authority that signed the servers' certificates.
    pub ca: Option<PathBuf>,
    /// The network encrypts by itself.
    pub is_off: bool,
}

/// A host and a port, written `df://HOST:PORT` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) tls: Tls,
}

impl Endpoint {
    /// Sets how this process and the cluster encrypt their connections.
    #[must_use]
    pub fn with_tls(self, tls: Tls) -> Self {
        Self { tls, ..self }
    }

    /// Whether the host can only be this machine.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.strip_prefix("df://").unwrap_or(text).trim_end_matches('/').rsplit_once(':')?;
            Some(Self { host: url::Host::parse(host).ok()?.to_string(), port: port.parse().ok()?, tls: Tls::default() })
        };
        parse().ok_or("write a host and a port, such as `df://scheduler:50050`")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
