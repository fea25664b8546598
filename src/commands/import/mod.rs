//! `import`: take over a history that dbt or another tool made.

mod versions;

use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Schema};
use itertools::Itertools;
use serde::Serialize;

use self::versions::{Conversion, layout_of, unnamed_flag};
use super::conflict_retry;
use super::snapshot::masks;
use crate::columnar::Batches;
use crate::context::Context;
use crate::engine::{self, Audit, CompiledRules};
use crate::extract::{self, Reading};
use crate::model::{
    ColumnSpec, Error, Input, Location, Mask, MetaColumns, Micros, Result, Snapshot, Source, normal_name, same_name,
    time,
};
use crate::scd::CLOCK_TOLERANCE;
use crate::sql::Expression;
use crate::table::{self, Applied, Contents, Counts, DataFile, Operation, Transaction, open_each};
use crate::values::types;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Each end is the last day or moment of its version, and not the first of the next.
    pub inclusive_ends: bool,
    pub dry_run: bool,
}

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

pub fn run(snapshot: &Snapshot, from: &str, options: Options, ctx: &Context) -> Result<Imported> {
    let Options { inclusive_ends, dry_run } = options;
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
    let layout = layout_of(history.schema(), rules).map_err(|error| error.within(from))?;
    let compiled = CompiledRules::for_stored(&layout, rules)?;
    let zone = source.options.timezone.unwrap_or(chrono_tz::UTC);
    let type_of = |name: &str| {
        types::find_field(history.schema().fields(), name).map(|at| history.schema().field(at).data_type())
    };
    let is_of_dbt = type_of(&MetaColumns::default().scd_id).is_some();
    let conversion = |shift| Conversion {
        compiled: &compiled,
        updated_at: rules
            .updated_at
            .as_ref()
            .and_then(|time| Expression::compile(time, &layout.data_schema(), &rules.sql, ctx.now).ok()),
        zone,
        shift,
        unnamed_flag: unnamed_flag(&layout),
    };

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
        let columns = history.all_columns();
        let write = |conversion: &Conversion| {
            let parts = (0..history.parts().len()).collect_vec();
            parts.iter().for_each(|part| history.prefetch(*part, &columns));
            let read = |part| {
                Ok(Box::new(history.read(part, &columns, None)?.map(|batch| conversion.versions(&batch?))) as Batches)
            };
            let file_rows = ctx.tuning.file_rows(history.rows());
            let files = engine::write_versions(&compiled, transaction.output()?, file_rows, &ctx.budget, parts, read)?;
            let written = open_each(&files, |file| DataFile::open(file, &layout.schema, &scratch))?;
            engine::audit(&compiled, &layout, &written, &scratch).map(|audit| (files, audit))
        };
        let as_stated = conversion(0);
        let (mut files, mut audit) = write(&as_stated)?;
        // Only the gaps between the versions show how long their last moment is.
        if inclusive_ends {
            let by_type =
                if type_of(&rules.meta.valid_to) == Some(&DataType::Date32) { time::DAY } else { time::SECOND };
            (files, audit) = write(&conversion(audit.usual_gap().unwrap_or(by_type)))?;
        }
        check(&audit, &as_stated, !inclusive_ends && !is_of_dbt).map_err(|error| error.within(from))?;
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
        transaction.prune();
        let state = &mut transaction.contents.state;
        state.rules = rules.clone();
        masks::record(snapshot, &layout.schema, state, mask_key.as_ref());
        state.timezone = source.options.timezone;
        state.as_of = latest;
        // Another tool's versions may start before their `updated_at`.
        state.has_early_starts = !is_of_dbt;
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

/// Refuses a history that is not sound, or whose ends look inclusive unless that has been said.
fn check(audit: &Audit, conversion: &Conversion, may_be_inclusive: bool) -> Result<()> {
    const INCLUSIVE: &str = "if each end is the last day or moment of its version, pass `--inclusive-ends`";
    if let Some(gap) = audit.usual_gap().filter(|_| may_be_inclusive) {
        let gap = humantime::format_duration(std::time::Duration::from_micros(gap as u64));
        return Err(Error::refused(format!(
            "its ends look inclusive: most versions end {gap} before the next one starts"
        ))
        .hint(format_args!("nothing was written; {INCLUSIVE}")));
    }
    if !audit.problems().is_empty() {
        let inclusive = if may_be_inclusive { format!("; {INCLUSIVE}") } else { String::new() };
        return Err(Error::refused("its history is not sound").details(audit.problems()).hint(format_args!(
            "nothing was written; check `unique_key` and `dbt_valid_to_current`, or repair those rows in a copy and import that{inclusive}"
        )));
    }
    let flag =
        conversion.unnamed_flag.as_ref().filter(|(_, is_flag)| is_flag.load(Relaxed) && audit.versions > audit.live);
    flag.map_or(Ok(()), |(column, _)| {
        let name = conversion.compiled.layout.schema.field(*column).name();
        Err(Error::refused(format!("`{name}` is a current flag, which would not be kept up"))
            .hint(format_args!("nothing was written; put `dbt_is_current: {name}` under `snapshot_meta_column_names`")))
    })
}
