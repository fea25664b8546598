//! The statements that register a table in an engine, with a view of its current rows.

use itertools::Itertools;

use super::{DEFAULT_SCHEMA, url_of};
use crate::model::time::{self, SECOND};
use crate::model::{Listing, Location};
use crate::table::{Layout, deleted_flag};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Spark,
    Trino,
    Athena,
    Duckdb,
}

impl Engine {
    fn name(self, name: &str) -> String {
        let quote = if self == Self::Spark { "`" } else { "\"" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    fn string(self, text: &str) -> String {
        match self {
            Self::Spark => format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'")),
            _ => format!("'{}'", text.replace('\'', "''")),
        }
    }
}

/// `catalog` is Trino's name for its Delta Lake connector.
pub fn statements(engine: Engine, catalog: &str, listing: &Listing, table: &Location, layout: &Layout) -> Vec<String> {
    let schema = listing.schema.as_deref().unwrap_or(if engine == Engine::Duckdb { "main" } else { DEFAULT_SCHEMA });
    let prefix = match engine {
        Engine::Trino => format!("{}.{}", engine.name(catalog), engine.name(schema)),
        _ => engine.name(schema),
    };
    let name = format!("{prefix}.{}", engine.name(&listing.name));
    let create_schema = format!("CREATE SCHEMA IF NOT EXISTS {prefix}");
    let register = match engine {
        Engine::Spark => [
            create_schema,
            format!("CREATE TABLE IF NOT EXISTS {name} USING DELTA LOCATION {}", engine.string(&table.url)),
        ],
        Engine::Trino => {
            let arguments = [schema.to_lowercase(), listing.name.to_lowercase(), url_of(&table.url)];
            let arguments = arguments.iter().map(|text| engine.string(text)).join(", ");
            [create_schema, format!("CALL {}.system.register_table({arguments})", engine.name(catalog))]
        }
        // Athena defines tables in Hive's syntax, which is Spark's, and views in Trino's.
        Engine::Athena => {
            let hive = Engine::Spark;
            let name = format!("{}.{}", hive.name(schema), hive.name(&listing.name));
            let location = hive.string(&table.url);
            [
                format!("CREATE DATABASE IF NOT EXISTS {}", hive.name(schema)),
                format!(
                    "CREATE EXTERNAL TABLE IF NOT EXISTS {name} LOCATION {location} TBLPROPERTIES ('table_type' = 'DELTA')"
                ),
            ]
        }
        Engine::Duckdb => [
            create_schema,
            format!("CREATE OR REPLACE VIEW {name} AS SELECT * FROM delta_scan({})", engine.string(&table.url)),
        ],
    };
    let view = format!("{prefix}.{}", engine.name(&format!("{}_current", listing.name)));
    let columns = layout.data.iter().map(|column| engine.name(layout.schema.field(*column).name())).join(", ");
    let current = format!(
        "CREATE OR REPLACE VIEW {view} AS\nSELECT {columns}\nFROM {name}\nWHERE {}",
        is_current(engine, layout)
    );
    register.into_iter().chain([current]).collect()
}

fn is_current(engine: Engine, layout: &Layout) -> String {
    let name = |column: usize| engine.name(layout.schema.field(column).name());
    let end = name(layout.valid_to);
    // Some engines cut a time's microseconds.
    let mark = layout.valid_to_current.map(|mark| time::text(mark - mark.rem_euclid(SECOND)));
    let is_open = match (mark, engine) {
        (None, _) => format!("{end} IS NULL"),
        (Some(mark), Engine::Spark) => format!("{end} >= TIMESTAMP '{mark}Z'"),
        (Some(mark), Engine::Duckdb) => format!("{end} >= TIMESTAMPTZ '{mark}+00'"),
        (Some(mark), Engine::Trino | Engine::Athena) => format!("{end} >= TIMESTAMP '{mark} UTC'"),
    };
    let is_live =
        layout.is_deleted.map(|flag| format!(" AND {} IS DISTINCT FROM '{}'", name(flag), deleted_flag(true)));
    is_open + &is_live.unwrap_or_default()
}
