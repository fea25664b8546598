//! `import`: take over a history that dbt made.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Schema, TimestampMicrosecondType};
use itertools::Itertools;
use serde::Serialize;

use super::conflict_retry;
use super::snapshot::masks;
use crate::columnar::Batches;
use crate::context::Context;
use crate::engine::{self, CompiledRules};
use crate::extract::{self, Extract, Reading};
use crate::model::{
    ColumnSpec, Error, Input, Location, Mask, Micros, Result, Snapshot, Source, normal_name, same_name, time,
};
use crate::scd::CLOCK_TOLERANCE;
use crate::table::{
    self, Applied, Contents, Counts, DataFile, Layout, Operation, Transaction, deleted_flag, open_each,
};
use crate::values::{cast, types};

/// dbt users mark open versions with a day in one of the last years, and no real version ends then.
const SENTINELS_FROM: Micros = 32_503_680_000 * time::SECOND;

#[derive(Debug, Serialize)]
pub struct Imported {
    pub versions: u64,
    pub keys: u64,
    pub live: u64,
    /// Extracts are applied from just after this time.
    pub latest: Option<Micros>,
    /// The commit that was made. There is none in a dry run.
    pub version: Option<u64>,
}

/// The location `url`, with the table's storage options if it is in the same kind of store.
fn beside_table(url: &str, snapshot: &Snapshot) -> Location {
    let scheme = |location: &Location| location.url.split_once("://").map(|(scheme, _)| scheme.to_owned());
    let mut location = Location::new(url);
    if scheme(&location) == scheme(&snapshot.table) {
        location.storage_options = snapshot.table.storage_options.clone();
    }
    location
}

pub fn run(snapshot: &Snapshot, from: &str, dry_run: bool, ctx: &Context) -> Result<Imported> {
    let from = &beside_table(from, snapshot);
    table::check_properties(&snapshot.table_properties)?;
    let place = ctx.stores.place(&snapshot.table)?;
    let rules = &snapshot.rules;
    let scratch = ctx.scratch();
    // The history's columns are the source's, so they take its declared types and its zone.
    let mut source = Source { location: from.clone(), ..Source::default() };
    if let Input::Source(own) = &snapshot.input {
        source.columns = own.columns.clone();
        source.options.timezone = own.options.timezone;
    }
    let mask_key = masks::check(snapshot, &Contents::empty())?;
    add_masks(&mut source, snapshot);
    let listed = extract::discover(&source, &ctx.stores)?
        .pop()
        .ok_or_else(|| Error::refused(format!("there is nothing at {from}")))?;
    let history = extract::open(
        &source,
        &listed,
        &Reading { keys: &rules.unique_key, ..Reading::new(&Schema::empty(), &scratch, &ctx.observer) },
    )?;
    let layout = layout_of(&history, snapshot).map_err(|error| error.within(from))?;
    let compiled = CompiledRules::for_stored(&layout, rules)?;
    let zone = source.options.timezone.unwrap_or(chrono_tz::UTC);

    let imported = conflict_retry::on_conflict(&place, |version| {
        if version.is_some() {
            return Err(Error::refused(format!("there is already a table at {place}"))
                .hint("nothing was written; import before the first `snapshot`, or move that table away"));
        }
        let temporary = dry_run.then(|| ctx.temporary_folder()).transpose()?;
        let mut transaction = Transaction::create(&place, ctx.now)?;
        if let Some((_, folder)) = &temporary {
            transaction = transaction.writing_to(folder);
        }
        transaction.configure(snapshot)?;
        let rows = history.rows();
        let columns = history.all_columns();
        (0..history.parts().len()).for_each(|part| history.prefetch(part, &columns));
        let files = engine::write_versions(
            &compiled,
            transaction.output()?,
            ctx.tuning.file_rows(rows),
            &ctx.budget,
            (0..history.parts().len()).collect(),
            |part| {
                Ok(Box::new(history.read(part, &columns, None)?.map(|batch| conform(&batch?, &layout, zone)))
                    as Batches)
            },
        )?;

        let written = open_each(&files, |file| DataFile::open(file, &layout.schema, &scratch))?;
        let audit = engine::audit(&compiled, &layout, &written, &scratch)?;
        if !audit.problems().is_empty() {
            return Err(Error::refused(format!("the history in {from} is not sound"))
                .details(audit.problems())
                .hint("nothing was written; check `unique_key` and `dbt_valid_to_current`, or repair those rows in a copy and import that"));
        }
        // Extracts resume after the latest time, and no later change to such a key would count.
        if let Some(latest) = audit.latest.filter(|latest| *latest > ctx.now + CLOCK_TOLERANCE) {
            let latest = time::text(latest);
            let key = compiled.describe_key(&audit.latest_key);
            return Err(Error::refused(format!("the history in {from} has a time in the future: {latest}, for {key}"))
                .hint(
                    "nothing was written; give such versions the time at which dbt saw them in a copy, and import that",
                ));
        }
        let latest = audit.latest.map(|latest| latest.min(ctx.now));
        transaction.contents.schema = layout.schema.clone();
        transaction.contents.files = files;
        let state = &mut transaction.contents.state;
        state.rules = rules.clone();
        masks::record(snapshot, &layout.schema, state, mask_key.as_ref());
        state.timezone = source.options.timezone;
        state.as_of = latest;
        state.imported_to = latest;
        state.noted_after = audit.latest;
        let counts = Counts { new: audit.keys, live: audit.live, ..Counts::default() };
        transaction.record(&Applied {
            as_of: latest.unwrap_or(0),
            extract: from.to_string(),
            applied_at: ctx.now,
            counts,
            ..Applied::default()
        })?;

        let version = if dry_run { None } else { Some(transaction.commit(Operation::Import)?.version) };
        Ok(Imported { versions: audit.versions, keys: audit.keys, live: audit.live, latest, version })
    })?;
    crate::catalog::register(snapshot, &place).map(|()| imported)
}

/// The history has no source behind it, so every mask applies to its column of that name.
fn add_masks(history: &mut Source, snapshot: &Snapshot) {
    if matches!(snapshot.input, Input::Query(_)) {
        history.columns.extend(masks::specs(snapshot).unique_by(|spec| normal_name(&spec.name)).cloned());
    }
    let words = snapshot
        .rules
        .unique_key
        .iter()
        .flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != '_').chain([part.as_str()]));
    // An id is an unkeyed hash of the key, from which a guess at that could be confirmed.
    if words
        .cartesian_product(history.masked_columns().collect_vec())
        .any(|(word, spec)| spec.names().any(|name| same_name(name, word)))
    {
        let name = snapshot.rules.meta.scd_id.clone();
        history.columns.push(ColumnSpec { name, mask: Some(Mask::Hmac), ..ColumnSpec::default() });
    }
}

fn layout_of(history: &Extract, snapshot: &Snapshot) -> Result<Layout> {
    let meta = &snapshot.rules.meta;
    let fields = history.schema().fields();
    let has = |name: &str| fields.iter().any(|field| same_name(field.name(), name));
    if let Some(missing) = meta.all()[..4].iter().find(|name| !has(name)) {
        return Err(Error::refused(format!("there is no meta column `{missing}`"))
            .hint("nothing was written; if dbt gave it another name, set the same `snapshot_meta_column_names` here"));
    }
    let is_data = |field: &&FieldRef| !meta.all().iter().any(|name| same_name(name, field.name()));
    Layout::around(&fields.iter().filter(is_data).cloned().collect_vec(), &snapshot.rules, has(&meta.is_deleted))
}

/// dbt's rows in the table's columns and types.
fn conform(batch: &RecordBatch, layout: &Layout, zone: chrono_tz::Tz) -> Result<RecordBatch> {
    let convert = |field: &FieldRef, to: &DataType| {
        let position = types::find_field(batch.schema_ref().fields(), field.name());
        let Some(values) = position.map(|position| batch.column(position)) else {
            return Ok(new_null_array(to, batch.num_rows()));
        };
        cast::lossless(values, to, zone).map_err(|cast_error| {
            Error::refused(format!("the value `{}` does not fit the meta column `{}`", cast_error.value, field.name()))
                .hint("nothing was written; repair it in a copy and import that")
        })
    };
    let columns = layout.schema.fields().iter().enumerate().map(|(column, field)| -> Result<ArrayRef> {
        if Some(column) == layout.is_deleted {
            let flags = convert(field, &DataType::Boolean)?;
            let flags = flags.as_boolean().iter().map(|flag| deleted_flag(flag == Some(true)));
            return Ok(Arc::new(StringViewArray::from_iter_values(flags)));
        }
        let values = convert(field, field.data_type())?;
        if column != layout.valid_to {
            return Ok(values);
        }
        // The mark of an open version is one spelling in every zone, and has been read in the source's like the other times.
        let is_mark = |end: &Micros| {
            let local = chrono::DateTime::from_timestamp_micros(*end).map(|end| end.with_timezone(&zone).naive_local());
            local.is_some_and(|local| Some(local.and_utc().timestamp_micros()) == layout.valid_to_current)
        };
        let ends = values.as_primitive::<TimestampMicrosecondType>().iter();
        let ends = ends.map(|end| match layout.end(end.filter(|end| !is_mark(end))) {
            Some(end) if end >= layout.valid_to_current.unwrap_or(SENTINELS_FROM).min(SENTINELS_FROM) => {
                Err(Error::refused(format!(
                    "a version ends at {}, which looks like the mark of an open one",
                    time::text(end)
                ))
                .hint("nothing was written; set the same `dbt_valid_to_current` as in dbt"))
            }
            end => Ok(end.or(layout.valid_to_current)),
        });
        Ok(Arc::new(ends.collect::<Result<TimestampMicrosecondArray>>()?.with_timezone("UTC")))
    });
    Ok(RecordBatch::try_new(layout.schema.clone(), columns.collect::<Result<_>>()?)?)
}
