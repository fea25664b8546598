//! From a location to its store: schemes, options and credentials.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::signer::Signer;
use object_store::{ClientConfigKey, CredentialProvider, ObjectStore, RetryConfig};
use parking_lot::Mutex;

use super::cloud::Cloud;
use super::disk::Disk;
use super::retry::Reconnecting;
use super::single_delete::SingleDelete;
use super::{Store, StorePath, without_secrets};
use crate::model::{Error, Location, Result};
use crate::runtime::block_on;

type Options = BTreeMap<String, String>;
type Connections = HashMap<(String, Options), Arc<dyn Store>>;

/// Opens stores, and keeps each one's connections for the next location in it.
#[derive(Clone, Default)]
pub struct Stores(Arc<Mutex<Connections>>);

impl Stores {
    /// Serves every URL under `prefix`, such as `s3://bucket/`, from a store of the caller's.
    #[cfg(test)]
    pub fn mount(&self, prefix: &str, store: Arc<dyn ObjectStore>) {
        let cloud = Cloud { store: Reconnecting::new(store), prefix: prefix.to_owned(), single_delete: None };
        self.0.lock().insert((prefix.to_owned(), Options::new()), Arc::new(cloud));
    }

    /// The location's text is taken literally: it is neither percent-decoded nor a pattern.
    pub fn place(&self, location: &Location) -> Result<StorePath> {
        let url = location.url.strip_prefix("file://").unwrap_or(&location.url);
        let Some((scheme, rest)) = url.split_once("://") else {
            let path =
                std::path::absolute(url).map_err(|error| Error::config(format!("`{url}` is not a path: {error}")))?;
            let key = path.components().collect::<std::path::PathBuf>().to_string_lossy().into_owned();
            return Ok(StorePath { store: Arc::new(Disk), key });
        };
        if location.to_string() != url {
            return Err(Error::config(format!("the URL of {location} holds credentials or a query"))
                .hint("pass credentials in the cloud's usual variables, or under `storage_options`"));
        }
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let id = (format!("{scheme}://{bucket}/"), location.storage_options.clone());
        let mut connections = self.0.lock();
        if !connections.contains_key(&id) {
            let cloud = connect(scheme, &id.0, &id.1).map_err(|error| error.within(location))?;
            connections.insert(id.clone(), Arc::new(cloud));
        }
        Ok(StorePath { store: connections[&id].clone(), key: key.trim_matches('/').to_owned() })
    }
}

fn connect(scheme: &str, url: &str, options: &Options) -> Result<Cloud> {
    let mut options: Options = options.iter().map(|(key, value)| (key.to_lowercase(), value.clone())).collect();
    let mut retry = RetryConfig { retry_timeout: Duration::from_secs(120), ..RetryConfig::default() };
    if let Some(count) = options.remove("max_retries") {
        retry.max_retries =
            count.parse().map_err(|_| Error::config("the storage option `max_retries` must be a count"))?;
    }
    let cloud = |store: Arc<dyn ObjectStore>, signer: Option<Arc<dyn Signer>>| Cloud {
        store: Reconnecting::new(store),
        prefix: url.to_owned(),
        single_delete: signer.map(|signer| SingleDelete::new(signer, &options).into()),
    };
    Ok(match scheme {
        "s3" | "s3a" => {
            let store = Arc::new(s3(options.clone())?.with_url(url).with_retry(retry).build().map_err(invalid)?);
            cloud(store.clone(), Some(store))
        }
        "gs" => {
            let builder =
                configure(GoogleCloudStorageBuilder::from_env(), &options, GoogleCloudStorageBuilder::with_config)?;
            cloud(Arc::new(builder.with_url(url).with_retry(retry).build().map_err(invalid)?), None)
        }
        "az" | "abfs" | "abfss" => {
            let builder = configure(MicrosoftAzureBuilder::from_env(), &options, MicrosoftAzureBuilder::with_config)?;
            let store = Arc::new(builder.with_url(url).with_retry(retry).build().map_err(invalid)?);
            cloud(store.clone(), Some(store))
        }
        _ => {
            return Err(Error::config(format!("`{scheme}://` is not a kind of storage that lakesnap knows"))
                .hint("use a path, `s3://`, `gs://`, `az://` or `abfss://`"));
        }
    })
}

fn invalid(error: object_store::Error) -> Error {
    Error::config(without_secrets(&error.to_string()))
}

fn configure<B, K: std::str::FromStr>(builder: B, options: &Options, set: fn(B, K, String) -> B) -> Result<B> {
    options.iter().try_fold(builder, |builder, (name, value)| {
        let key = name.parse().map_err(|_| Error::config(format!("`{name}` is not a storage option of this cloud")))?;
        Ok(set(builder, key, value.clone()))
    })
}

fn s3(mut options: Options) -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey as Key;
    let profile = options.remove("profile").or(options.remove("aws_profile"));
    let names = |key: Key| options.keys().any(|name| name.parse().ok() == Some(key));
    // Options that name an account must not be mixed with the environment's keys or session token.
    let own_account = profile.is_some() || names(Key::AccessKeyId);
    let mut builder = AmazonS3Builder::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().to_lowercase();
        let Some(key) = name.parse().ok().filter(|_| name.starts_with("aws_") && !value.is_empty()) else { continue };
        let is_account = matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token);
        if !(own_account && is_account || key == Key::S3Endpoint && names(Key::Endpoint)) {
            builder = builder.with_config(key, value.to_string_lossy());
        }
    }
    builder = configure(builder, &options, AmazonS3Builder::with_config)?;

    check_request_parts(&builder)?;

    let is_anonymous = builder.get_config_value(&Key::SkipSignature).is_some_and(|value| value == "true");
    if builder.get_config_value(&Key::AccessKeyId).is_none() && !is_anonymous {
        builder = with_aws_chain(builder, profile);
    }
    let endpoint = builder.get_config_value(&Key::S3Endpoint).or(builder.get_config_value(&Key::Endpoint));
    if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
        builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), "true");
    }
    Ok(builder)
}

/// `object_store` panics on a setting that cannot stand in a URL or a header.
fn check_request_parts(builder: &AmazonS3Builder) -> Result<()> {
    use AmazonS3ConfigKey as Key;
    let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_graphic());
    for key in [Key::AccessKeyId, Key::Token, Key::Region, Key::DefaultRegion, Key::Endpoint, Key::S3Endpoint] {
        let Some(value) = builder.get_config_value(&key) else { continue };
        let name = key.as_ref();
        if !is_word(&value) {
            return Err(Error::config(format!("`{name}` holds a space, a line break or another odd character"))
                .hint("correct it in the environment or under `storage_options`"));
        }
        let is_web = url::Url::parse(&value).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        if matches!(key, Key::Endpoint | Key::S3Endpoint) && !is_web {
            return Err(Error::config(format!("`{name}` is not a URL")).hint("start it with `https://` or `http://`"));
        }
    }
    Ok(())
}

/// Profiles, SSO, web identity and roles, as the AWS tools resolve them.
fn with_aws_chain(mut builder: AmazonS3Builder, profile: Option<String>) -> AmazonS3Builder {
    use aws_config::environment::EnvironmentVariableRegionProvider;
    use aws_config::meta::region::RegionProviderChain;
    use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};

    let mut profile_region = ProfileFileRegionProvider::builder();
    if let Some(name) = &profile {
        profile_region = profile_region.profile_name(name);
    }
    // The SDK's own chain would wait for the instance metadata service wherever no region is set.
    let region = RegionProviderChain::first_try(
        builder.get_config_value(&AmazonS3ConfigKey::Region).map(aws_config::Region::new),
    )
    .or_else(EnvironmentVariableRegionProvider::new())
    .or_else(profile_region.build())
    .or_else("us-east-1");
    let region = block_on(region.region());
    let mut loader = aws_config::from_env().region(region.clone());
    if let Some(name) = &profile {
        // A profile that assumes a role calls STS, which needs the region too.
        let settings = aws_config::provider_config::ProviderConfig::default().with_region(region);
        let only_this_profile =
            ProfileFileCredentialsProvider::builder().configure(&settings).profile_name(name).build();
        loader = loader.profile_name(name).credentials_provider(only_this_profile);
    }
    let config = block_on(loader.load());
    if let Some(region) = config.region() {
        builder = builder.with_region(region.as_ref());
    }
    if let (Some(endpoint), None) = (config.endpoint_url(), builder.get_config_value(&AmazonS3ConfigKey::Endpoint)) {
        builder = builder.with_endpoint(endpoint);
    }
    match config.credentials_provider() {
        Some(provider) => {
            builder.with_credentials(Arc::new(AwsChain { provider, cached: tokio::sync::Mutex::default() }))
        }
        None => builder,
    }
}

#[derive(Debug)]
struct AwsChain {
    provider: SharedCredentialsProvider,
    cached: tokio::sync::Mutex<Option<aws_credential_types::Credentials>>,
}

#[async_trait::async_trait]
impl CredentialProvider for AwsChain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        let soon = SystemTime::now() + Duration::from_secs(300);
        let keys = match cached.take().filter(|keys| keys.expiry().is_none_or(|expiry| expiry > soon)) {
            Some(keys) => keys,
            None => (self.provider.provide_credentials().await)
                .map_err(|error| object_store::Error::Generic { store: "AWS credentials", source: Box::new(error) })?,
        };
        let keys = cached.insert(keys);
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().to_owned(),
            secret_key: keys.secret_access_key().to_owned(),
            token: keys.session_token().map(str::to_owned),
        }))
    }
}
