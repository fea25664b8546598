//! From a location to its store: schemes, options and credentials.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use object_store::azure::{AzureAccessKey, AzureConfigKey, AzureCredential, MicrosoftAzureBuilder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientConfigKey, CredentialProvider, RetryConfig, StaticCredentialProvider};
use parking_lot::Mutex;

use super::cloud::Cloud;
use super::disk::Disk;
use super::http::{Connector, LazyClient};
use super::ranged_copy::{Api, RangedCopy};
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
    pub fn mount(
        &self,
        prefix: &str,
        store: Arc<impl object_store::ObjectStore + object_store::multipart::MultipartStore>,
    ) {
        let cloud = Cloud::new(store, prefix);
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
    let mut retry = RetryConfig::default();
    if let Some(count) = options.remove("max_retries") {
        retry.max_retries =
            count.parse().map_err(|_| Error::config("the storage option `max_retries` must be a count"))?;
    }
    let may_copy = options.remove("ranged_copy").map_or(Ok(true), |choice| choice.to_lowercase().parse());
    let may_copy = may_copy.map_err(|_| Error::config("the storage option `ranged_copy` must be true or false"))?;
    let mut cloud = match scheme {
        "s3" | "s3a" => connect_s3(s3(options)?.with_retry(retry), url)?,
        "gs" => {
            let builder =
                configure(GoogleCloudStorageBuilder::from_env(), &options, GoogleCloudStorageBuilder::with_config)?;
            let builder = builder.with_url(url).with_retry(retry).with_http_connector(Connector);
            Cloud::new(Arc::new(builder.build().map_err(invalid)?), url)
        }
        "az" | "abfs" | "abfss" => {
            let builder = configure(MicrosoftAzureBuilder::from_env(), &options, MicrosoftAzureBuilder::with_config)?;
            connect_azure(builder.with_retry(retry), url)?
        }
        _ => {
            return Err(Error::config(format!("`{scheme}://` is not a kind of storage that lakesnap knows"))
                .hint("use a path, `s3://`, `gs://`, `az://` or `abfss://`"));
        }
    };
    cloud.ranged_copy.take_if(|_| !may_copy);
    Ok(cloud)
}

fn connect_s3(builder: AmazonS3Builder, url: &str) -> Result<Cloud> {
    use AmazonS3ConfigKey as Key;
    let setting = |key| builder.get_config_value(&key);
    let store = Arc::new(builder.clone().with_url(url).with_http_connector(Connector).build().map_err(invalid)?);
    let client = Arc::new(LazyClient::new(|key| setting(Key::Client(key))));
    let api = Api::S3 {
        store: store.clone(),
        bucket: url.split('/').nth(2).unwrap_or_default().to_owned(),
        region: region_of(&builder),
        is_requester_paid: setting(Key::RequestPayer).is_some_and(|value| value == "true"),
    };
    // R2 wants parts of one size. With a checksum, `object_store` wants each part's in a form that it keeps private.
    let is_r2 =
        setting(Key::S3Endpoint).or(setting(Key::Endpoint)).is_some_and(|url| url.contains(".r2.cloudflarestorage."));
    let can_copy =
        !is_r2 && setting(Key::Checksum).is_none() && setting(Key::SkipSignature).is_none_or(|skips| skips != "true");
    Ok(Cloud {
        ranged_copy: can_copy.then(|| RangedCopy::new(api, client.clone()).into()),
        single_delete: Some(SingleDelete { signer: store.clone(), client }.into()),
        ..Cloud::new(store, url)
    })
}

fn connect_azure(builder: MicrosoftAzureBuilder, url: &str) -> Result<Cloud> {
    let builder = builder.with_url(url).with_http_connector(Connector);
    let store = Arc::new(builder.clone().build().map_err(invalid)?);
    let client = Arc::new(LazyClient::new(|key| builder.get_config_value(&AzureConfigKey::Client(key))));
    let no_key = AzureCredential::AccessKey(AzureAccessKey::try_new("").map_err(Error::internal)?);
    let locator = builder.clone().with_credentials(Arc::new(StaticCredentialProvider::new(no_key))).build();
    // In `abfss://container@account.dfs.core.windows.net`, the URL names the account.
    let named = url.split_once('@').and_then(|(_, host)| host.split('.').next()).map(str::to_owned);
    let api = Api::Azure {
        store: store.clone(),
        account: named.or(builder.get_config_value(&AzureConfigKey::AccountName)).unwrap_or_default(),
        locator: Box::new(locator.map_err(invalid)?),
    };
    Ok(Cloud {
        ranged_copy: Some(RangedCopy::new(api, client.clone()).into()),
        single_delete: Some(SingleDelete { signer: store.clone(), client }.into()),
        ..Cloud::new(store, url)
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

/// The credentials and the region of the AWS account that holds a location, or else of the environment.
pub fn aws_account(location: &Location) -> Result<(AwsCredentialProvider, String)> {
    let is_s3 = ["s3://", "s3a://"].iter().any(|scheme| location.url.starts_with(scheme));
    let builder = s3(if is_s3 { location.storage_options.clone() } else { Options::new() })?;
    let region = region_of(&builder);
    let store = builder.with_bucket_name("any").with_http_connector(Connector).build().map_err(invalid)?;
    Ok((store.credentials().clone(), region))
}

fn region_of(builder: &AmazonS3Builder) -> String {
    let keys = [AmazonS3ConfigKey::Region, AmazonS3ConfigKey::DefaultRegion];
    keys.iter().find_map(|key| builder.get_config_value(key)).unwrap_or_else(|| "us-east-1".to_owned())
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
