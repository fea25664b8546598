//! AWS Glue's Data Catalog. Its SDK would add minutes to the build, for four calls that are plain signed JSON.

use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use serde_json::{Value, json};

use super::{Entry, hive_type, send, unavailable};
use crate::model::{Error, Location, Result};
use crate::runtime::block_on;
use crate::storage::{LazyClient, aws_account, without_secrets};

/// Glue refuses longer ones.
const LONGEST_COMMENT: usize = 255;
const LONGEST_DESCRIPTION: usize = 2048;

pub struct Glue<'a> {
    client: LazyClient,
    credentials: AwsCredentialProvider,
    region: String,
    url: String,
    catalog_id: Option<&'a str>,
}

impl<'a> Glue<'a> {
    /// It signs as the account that holds the `table`.
    pub fn new(url: Option<&str>, region: Option<&str>, catalog_id: Option<&'a str>, table: &Location) -> Result<Self> {
        let (credentials, own_region) = aws_account(table)?;
        let region = region.map_or(own_region, str::to_owned);
        let variable = |name| std::env::var(name).ok().filter(|url| !url.is_empty());
        let given = url
            .map(str::to_owned)
            .or_else(|| variable("AWS_ENDPOINT_URL_GLUE"))
            .or_else(|| variable("AWS_ENDPOINT_URL"));
        let url = given.unwrap_or_else(|| format!("https://glue.{region}.amazonaws.com"));
        Ok(Self { client: LazyClient::new(|_| None), credentials, region, url, catalog_id })
    }

    /// `None` if what it names does not exist.
    fn call(&self, action: &str, mut input: Value) -> Result<Option<Value>> {
        self.catalog_id.inspect(|id| input["CatalogId"] = json!(id));
        let request = http::Request::post(&self.url)
            .header(http::header::CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", format!("AWSGlue.{action}"))
            .body(input.to_string().into());
        let request = request.ok().filter(|request| request.uri().scheme().is_some());
        let mut request = request.ok_or_else(|| Error::config("its endpoint is not a URL"))?;
        let (status, reply) = block_on(async {
            let credential = self.credentials.get_credential().await;
            let credential = credential.map_err(|error| unavailable(without_secrets(&error.to_string())))?;
            AwsAuthorizer::new(&credential, "glue", &self.region).authorize(&mut request, None);
            send(&self.client, request).await
        })?;
        let kind = reply["__type"].as_str().unwrap_or_default();
        match status.is_success() {
            true => Ok(Some(reply)),
            false if kind.ends_with("EntityNotFoundException") => Ok(None),
            // Snapshots that run at once may each create their database.
            false if kind.ends_with("AlreadyExistsException") && action == "CreateDatabase" => Ok(Some(reply)),
            // The message of a wrong signature quotes the session's token.
            false if kind.contains("Signature") => Err(unavailable(format!("{action} failed: {kind}"))),
            false => {
                let message = reply["Message"].as_str().or(reply["message"].as_str()).unwrap_or_default();
                Err(unavailable(
                    format!("{action} failed with {status}: {kind} {message}").trim_end_matches([' ', ':']),
                ))
            }
        }
    }

    pub fn register(&self, entry: &Entry) -> Result<()> {
        let database = &entry.schema;
        let found = self.call("GetTable", json!({"DatabaseName": database, "Name": entry.name}))?;
        let Some(found) = found.as_ref().map(|reply| &reply["Table"]) else {
            let create = || {
                self.call(
                    "CreateTable",
                    json!({"DatabaseName": database, "TableInput": table_input(entry, &Value::Null)}),
                )
            };
            if create()?.is_none() {
                self.call("CreateDatabase", json!({"DatabaseInput": {"Name": database}}))?;
                create()?.ok_or_else(|| unavailable(format!("there is no database `{database}`")))?;
            }
            return Ok(());
        };
        // Spark keeps the real location among the SerDe's parameters.
        let storage = &found["StorageDescriptor"];
        entry.check_is_ours(storage["SerdeInfo"]["Parameters"]["path"].as_str().or(storage["Location"].as_str()))?;
        let wanted = table_input(entry, found);
        let said = |table: &Value| {
            let columns = table["StorageDescriptor"]["Columns"].as_array().into_iter().flatten();
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let columns = columns.flat_map(|column| ["Name", "Type", "Comment"].map(|key| text(&column[key])));
            columns.chain([text(&table["Description"]), text(&table["Parameters"]["table_type"])]).collect::<Vec<_>>()
        };
        if said(found) != said(&wanted) {
            self.call("UpdateTable", json!({"DatabaseName": database, "TableInput": wanted}))?;
        }
        Ok(())
    }
}

/// What others have put in the entry that is `found` stays.
fn table_input(entry: &Entry, found: &Value) -> Value {
    let shortened = |text: &str, longest| text.replace(['\r', '\n'], " ").chars().take(longest).collect::<String>();
    let column = |(field, comment): (&arrow::datatypes::FieldRef, Option<&str>)| {
        let data_type = hive_type(field.data_type()).replace("timestamp_ntz", "timestamp");
        let mut column = json!({"Name": field.name().to_lowercase(), "Type": data_type});
        comment.inspect(|comment| column["Comment"] = json!(shortened(comment, LONGEST_COMMENT)));
        column
    };
    let mut input = json!({"Name": entry.name, "TableType": "EXTERNAL_TABLE"});
    for kept in ["Description", "Owner", "Parameters", "Retention", "StorageDescriptor"] {
        found.get(kept).inspect(|value| input[kept] = Value::clone(value));
    }
    entry
        .descriptions
        .table
        .as_ref()
        .inspect(|text| input["Description"] = json!(shortened(text, LONGEST_DESCRIPTION)));
    input["Parameters"]["EXTERNAL"] = json!("TRUE");
    input["Parameters"]["table_type"] = json!("delta");
    input["Parameters"]["spark.sql.sources.provider"] = json!("delta");
    input["StorageDescriptor"]["Location"] = json!(entry.location);
    input["StorageDescriptor"]["SerdeInfo"]["Parameters"]["path"] = json!(entry.location);
    input["StorageDescriptor"]["Columns"] = entry.fields().map(column).collect();
    input
}
