//! `log`: the extracts that a table has taken in, and its erasures.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use itertools::Itertools;

use crate::context::Context;
use crate::engine;
use crate::history::Rows;
use crate::model::{Location, Micros, Result, time};
use crate::table::{Applied, Counts, Table};

/// An extract or an erasure.
struct Entry<'a> {
    version: u64,
    applied_at: Micros,
    extract: Option<&'a Applied>,
    erasure: Option<String>,
}

/// One row for each applied extract and each erasure, in the order of their commits.
pub fn run(table: &Location, ctx: &Context) -> Result<Rows> {
    let Table { place, contents, .. } = Table::require(&ctx.stores.place(table)?)?;
    let mut state = contents.state.clone();
    engine::upgrade_erased_keys(&mut state, &contents, &place)?;
    let applied = state.applied(&place)?;
    let extracts = applied.iter().map(|applied| Entry {
        version: applied.version,
        applied_at: applied.applied_at,
        extract: Some(applied),
        erasure: None,
    });
    let erasures = state.erasures(&place)?.into_iter().map(|erasure| Entry {
        version: erasure.version,
        applied_at: erasure.applied_at,
        extract: None,
        erasure: Some(erasure.in_words()),
    });
    let entries = extracts.merge_by(erasures, |extract, erasure| extract.version <= erasure.version).collect_vec();

    let times = |of: fn(&Entry) -> Option<Micros>| -> ArrayRef {
        Arc::new(entries.iter().map(of).collect::<TimestampMicrosecondArray>().with_timezone("UTC"))
    };
    let counts = |of: fn(&Counts) -> u64| -> ArrayRef {
        Arc::new(entries.iter().map(|entry| Some(of(&entry.extract?.counts) as i64)).collect::<Int64Array>())
    };
    let texts = |of: fn(&Entry) -> Option<String>| -> ArrayRef {
        Arc::new(entries.iter().map(of).collect::<StringViewArray>())
    };
    let batch = RecordBatch::try_from_iter([
        ("as_of", times(|entry| Some(entry.extract?.as_of))),
        ("new", counts(|counts| counts.new)),
        ("changed", counts(|counts| counts.changed)),
        ("deleted", counts(|counts| counts.deleted)),
        ("unchanged", counts(|counts| counts.unchanged)),
        ("live", counts(|counts| counts.live)),
        ("version", Arc::new(Int64Array::from_iter_values(entries.iter().map(|entry| entry.version as i64)))),
        ("applied_at", times(|entry| Some(entry.applied_at - entry.applied_at.rem_euclid(time::SECOND)))),
        ("extract", texts(|entry| Some(entry.extract?.extract.clone()))),
        (
            "schema_changes",
            texts(|entry| Some(entry.extract?.schema_changes.join("; ")).filter(|text| !text.is_empty())),
        ),
        ("erasure", texts(|entry| entry.erasure.clone())),
    ])?;
    Ok(batch.into())
}
