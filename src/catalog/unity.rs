//! Unity Catalog, through its REST API.

use arrow::datatypes::{DataType, FieldRef};
use http::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{Entry, hive_type, send, unavailable};
use crate::model::{Error, Result};
use crate::runtime::block_on;
use crate::storage::LazyClient;
use crate::table::delta_field;

const API: &str = "/api/2.1/unity-catalog";

pub struct Unity<'a> {
    client: LazyClient,
    url: &'a str,
    catalog: &'a str,
    token: Option<&'a str>,
}

impl<'a> Unity<'a> {
    pub fn new(url: &'a str, catalog: &'a str, token: Option<&'a str>) -> Self {
        let url = url.trim_end_matches('/').trim_end_matches(API);
        Self {
            client: LazyClient::new(|_| None),
            url,
            catalog,
            token: token.map(str::trim).filter(|token| !token.is_empty()),
        }
    }

    /// `None` if what it names does not exist.
    fn call(&self, method: Method, path: &str, body: &Value) -> Result<Option<Value>> {
        let mut request = http::Request::builder().method(&method).uri(format!("{}{API}/{path}", self.url));
        if let Some(token) = self.token {
            request = request.header(http::header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = request.header(http::header::CONTENT_TYPE, "application/json").body(body.into());
        let request =
            request.map_err(|_| Error::config("its `url` or its `token` holds a character that it cannot"))?;
        let (status, reply) = block_on(send(&self.client, request))?;
        // Snapshots that run at once may each create their schema.
        let has_schema =
            path == "schemas" && reply["error_code"].as_str().is_some_and(|code| code.ends_with("ALREADY_EXISTS"));
        match status {
            _ if status.is_success() || has_schema => Ok(Some(reply)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => {
                let message = reply["message"].as_str().unwrap_or_default();
                let message = self.token.map_or(message.to_owned(), |token| message.replace(token, "***"));
                Err(unavailable(
                    format!("{method} {path} failed with {status}: {message}").trim_end_matches([' ', ':']),
                ))
            }
        }
    }

    pub fn register(&self, entry: &Entry) -> Result<()> {
        let escaped = |name: &str| {
            utf8_percent_encode(name, NON_ALPHANUMERIC).to_string().replace("%5F", "_").replace("%2D", "-")
        };
        let full_name = [self.catalog, &entry.schema, &entry.name].map(escaped).join(".");
        let table = format!("tables/{full_name}");
        let mut wanted = self.table(entry)?;
        let Some(found) = self.call(Method::GET, &table, &Value::Null)? else { return self.create(entry, &wanted) };
        let is_external = found["table_type"] == "EXTERNAL";
        entry.check_is_ours(found["storage_location"].as_str().filter(|_| is_external))?;
        let said = |table: &Value| {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let columns = table["columns"].as_array().into_iter().flatten();
            let columns = columns.flat_map(|column| ["name", "type_text", "comment"].map(|key| text(&column[key])));
            columns.chain([text(&table["comment"])]).collect::<Vec<_>>()
        };
        // Databricks follows the Delta log by itself, and a new entry there would lose its tags and lineage.
        if said(&found) == said(&wanted) || found.get("metastore_id").is_some() {
            return Ok(());
        }
        // The open-source server cannot alter a table, so the entry is made again with its grants.
        let permissions = format!("permissions/table/{full_name}");
        let granted = self.call(Method::GET, &permissions, &Value::Null)?.unwrap_or_default();
        wanted["properties"] = found["properties"].clone();
        self.call(Method::DELETE, &table, &Value::Null)?;
        self.create(entry, &wanted)?;
        let grants = granted["privilege_assignments"].as_array().into_iter().flatten();
        let changes: Vec<_> = grants
            .map(|grant| json!({"principal": grant["principal"], "add": grant["privileges"], "remove": []}))
            .collect();
        if !changes.is_empty() {
            self.call(Method::PATCH, &permissions, &json!({"changes": changes}))?;
        }
        Ok(())
    }

    fn create(&self, entry: &Entry, table: &Value) -> Result<()> {
        if self.call(Method::POST, "tables", table)?.is_none() {
            self.call(Method::POST, "schemas", &json!({"name": entry.schema, "catalog_name": self.catalog}))?;
            self.call(Method::POST, "tables", table)?.ok_or_else(|| {
                Error::config(format!("there is no catalog `{}`", self.catalog))
                    .hint("the table is up to date; create the catalog, or correct `catalog` and `url`")
            })?;
        }
        Ok(())
    }

    fn table(&self, entry: &Entry) -> Result<Value> {
        let column = |(position, (field, comment)): (usize, (&FieldRef, Option<&str>))| {
            let type_text = hive_type(field.data_type());
            let type_name = match type_text.split(['<', '(']).next().unwrap_or_default() {
                "tinyint" => "byte",
                "smallint" => "short",
                "bigint" => "long",
                other => other,
            };
            let (precision, scale) = match field.data_type() {
                DataType::Decimal128(precision, scale) => (*precision, *scale),
                _ => (0, 0),
            };
            Ok(json!({
                "name": field.name(),
                "position": position,
                "type_name": type_name.to_uppercase(),
                "type_text": type_text,
                "type_json": delta_field(field)?,
                "type_precision": precision,
                "type_scale": scale,
                "nullable": true,
                "comment": comment,
            }))
        };
        Ok(json!({
            "name": entry.name,
            "catalog_name": self.catalog,
            "schema_name": entry.schema,
            "table_type": "EXTERNAL",
            "data_source_format": "DELTA",
            "storage_location": entry.location,
            "comment": entry.descriptions.table,
            "columns": entry.fields().enumerate().map(column).collect::<Result<Vec<_>>>()?,
        }))
    }
}
