//! Making a table known to other engines: in Glue, in Unity Catalog, or by statements to run in them.

pub mod ddl;
mod glue;
mod unity;

use arrow::datatypes::{DataType, FieldRef};
use itertools::Itertools;
use object_store::client::HttpRequest;
use serde_json::Value;

use crate::model::{Catalog, Descriptions, Error, Result, Snapshot, normal_name};
use crate::storage::{LazyClient, StorePath, without_secrets};
use crate::table::Table;
use crate::values::types::type_name;

/// Catalogs list a table that has no schema under this one.
const DEFAULT_SCHEMA: &str = "default";

/// What a catalog is to say of a table. Catalogs keep names in lower case.
struct Entry<'a> {
    schema: String,
    name: String,
    location: String,
    table: &'a Table,
    descriptions: Descriptions,
}

/// Creates the table's entry in the snapshot's catalog, or brings it up to date.
pub fn register(snapshot: &Snapshot, place: &StorePath) -> Result<()> {
    let listing = &snapshot.listing;
    let Some(catalog) = &listing.catalog else { return Ok(()) };
    let Some(table) = Table::open(place)? else { return Ok(()) };
    let entry = Entry {
        schema: listing.schema.as_deref().unwrap_or(DEFAULT_SCHEMA).to_lowercase(),
        name: listing.name.to_lowercase(),
        location: url_of(&snapshot.table.url),
        descriptions: listing.descriptions.clone().or(table.descriptions()),
        table: &table,
    };
    let registered = match catalog {
        Catalog::Glue { url, region, catalog_id } => {
            glue::Glue::new(url.as_deref(), region.as_deref(), catalog_id.as_deref(), &snapshot.table)?.register(&entry)
        }
        Catalog::Unity { url, catalog, token } => unity::Unity::new(url, catalog, token.as_deref()).register(&entry),
    };
    registered.map_err(|error| error.within(format_args!("{catalog:?}")))
}

fn url_of(location: &str) -> String {
    if location.contains("://") { location.to_owned() } else { format!("file://{location}") }
}

impl Entry<'_> {
    fn fields(&self) -> impl Iterator<Item = (&FieldRef, Option<&str>)> {
        let comment = |field: &FieldRef| self.descriptions.columns.get(&normal_name(field.name())).map(String::as_str);
        self.table.contents.schema.fields().iter().map(move |field| (field, comment(field)))
    }

    /// An entry that points elsewhere is somebody else's table.
    fn check_is_ours(&self, location: Option<&str>) -> Result<()> {
        let plain = |url: &str| {
            let url = percent_encoding::percent_decode_str(url).decode_utf8_lossy().replacen("s3a://", "s3://", 1);
            url.trim_start_matches("file:").trim_matches('/').to_owned()
        };
        if location.is_some_and(|location| plain(location) == plain(&self.location)) {
            return Ok(());
        }
        let Self { schema, name, location: ours, .. } = self;
        let theirs = without_secrets(location.unwrap_or("no location"));
        Err(Error::refused(format!("`{schema}.{name}` is already registered with {theirs}, and the table is at {ours}"))
            .hint("the table is up to date; give the snapshot another `schema` or `alias` and its present `location`, or drop that entry"))
    }
}

/// A type as Hive and Spark name it.
fn hive_type(data_type: &DataType) -> String {
    let member = |field: &FieldRef| format!("{}:{}", field.name(), hive_type(field.data_type()));
    match data_type {
        DataType::Float32 => "float".to_owned(),
        DataType::List(item) => format!("array<{}>", hive_type(item.data_type())),
        DataType::Struct(fields) => format!("struct<{}>", fields.iter().map(member).join(",")),
        DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => {
            format!("map<{}>", pair.iter().map(|field| hive_type(field.data_type())).join(","))
        }
        other => type_name(other),
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::storage(cause).hint("the table is up to date, and the next run registers it")
}

/// The status of a reply, and its JSON.
async fn send(client: &LazyClient, request: HttpRequest) -> Result<(http::StatusCode, Value)> {
    let host = request.uri().host().unwrap_or_default().to_owned();
    let no_reply = || unavailable(format!("there is no reply from {host}"));
    let reply = client.execute(request).await.ok_or_else(no_reply)?;
    let status = reply.status();
    let body = reply.into_body().bytes().await.map_err(|_| no_reply())?;
    Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
}
