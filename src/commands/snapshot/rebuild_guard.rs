//! What keeps a rebuild from losing the past.
//!
//! A history's inputs are its extracts, its other sources, its config and its SQL. If they are all there and unchanged,
//! replaying them loses nothing. Otherwise the rebuilt history is compared with the stored one.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::applied_files::AppliedFiles;
use super::definition::{definition, leaves};
use super::half_uploads;
use super::pending_extracts::{Pending, table_version};
use super::renames::spellings;
use crate::context::Context;
use crate::engine::{self, CompiledRules, History, Moments};
use crate::extract::{self, Listed};
use crate::model::{Error, ErrorKind, ExtractKind, Input, Micros, Result, Rules, Snapshot, counted, time};
use crate::storage::StorePath;
use crate::table::{Applied, Contents, DataFile, Layout, State, open_each};
use crate::values::types;

const EXAMPLES: usize = 5;

/// How the inputs of a stored history stand now.
pub struct Inputs {
    ledger: Vec<Applied>,
    /// The extracts and other sources that are gone or changed, in words.
    differences: Vec<String>,
    has_other_definition: bool,
    /// The times of the applied extracts that `skip` now leaves out, in whole or in part.
    skipped: HashSet<Micros>,
}

impl Inputs {
    pub fn check(snapshot: &Snapshot, state: &State, table: &StorePath, ctx: &Context) -> Result<Self> {
        let ledger = state.applied(table)?;
        let (sources, tables) = leaves(&snapshot.input);
        let mut listed = Vec::new();
        // What `skip` leaves out can be taken in again, provided that it is still there.
        let mut unskipped = Vec::new();
        for source in sources {
            listed.extend(extract::discover(source, &ctx.stores)?);
            if !source.options.skip.is_empty() {
                let mut source = source.clone();
                source.options.skip.clear();
                match extract::discover(&source, &ctx.stores) {
                    Err(error) if error.kind == ErrorKind::Refused => {}
                    found => unskipped.extend(found?),
                }
            }
        }
        let mut present: HashSet<_> = listed.iter().map(Listed::etag_hash).collect();
        for location in tables {
            present.insert(table_version(location, ctx)?.etag_hash);
        }
        let skippable: HashSet<_> = unskipped.iter().map(Listed::etag_hash).collect();
        let labels: HashSet<_> = listed.iter().chain(&unskipped).map(|listed| &listed.label).collect();

        let is_log = snapshot.rules.extract == ExtractKind::Changes;
        let mut differences = Vec::new();
        let mut skipped = HashSet::new();
        if state.repaired_to.is_some() {
            differences.push("`repair` gave up the record of some inputs".to_owned());
        }
        for applied in &ledger {
            if applied.is_import() {
                differences.push(format!("the history imported from {} cannot be replayed", applied.extract));
            } else if applied.definition.is_empty() {
                differences.push("format 1 did not record the inputs of the extracts that it applied".to_owned());
            }
            for input in applied.inputs.iter().filter(|input| !present.contains(&input.etag_hash)) {
                if skippable.contains(&input.etag_hash) {
                    skipped.insert(applied.as_of);
                } else {
                    let fate = if labels.contains(&input.label) { "has changed" } else { "is gone or has changed" };
                    differences.push(format!("{} {fate}", input.label));
                }
            }
        }
        if is_log && matches!(snapshot.input, Input::Query(_)) {
            differences.push("the SQL saw the files of each run apart, and a rebuild gives it all at once".to_owned());
        }
        if is_log {
            let logs = listed.into_iter().chain(unskipped).collect_vec();
            differences.extend(AppliedFiles::read(Some(state), table)?.differences(&logs)?);
        }
        let definition = definition(snapshot);
        let is_other = |applied: &Applied| !applied.definition.is_empty() && applied.definition != definition;
        let has_other_definition = ledger.iter().any(is_other);
        Ok(Self { ledger, differences: differences.into_iter().unique().collect(), has_other_definition, skipped })
    }

    /// Whether a rebuild would find every extract as it was applied.
    pub fn are_all_there(&self) -> bool {
        self.differences.is_empty()
    }

    /// Whether a rebuild can lose nothing, so that a hint may recommend one.
    pub fn are_unchanged(&self) -> bool {
        self.are_all_there() && !self.has_other_definition
    }
}

/// A rebuild's account of the history that it replaces.
pub struct Guard {
    /// The inputs that differ, in words. With none, the results need not be compared.
    differences: Vec<String>,
    moments: Moments,
    /// How many of the queue's extracts lie within the stored history.
    pub replayed: usize,
}

impl Guard {
    pub fn new(inputs: Inputs, state: &State, queue: &[Pending], is_log: bool, is_cut: bool) -> Self {
        let Inputs { ledger, mut differences, has_other_definition, skipped } = inputs;
        if has_other_definition {
            differences.push("the config or the SQL has changed".to_owned());
        }
        if is_log && is_cut {
            differences.push("a part of the log is out of range, or not ready".to_owned());
        }
        let queued: HashSet<_> = queue.iter().map(|pending| pending.as_of).collect();
        let is_left_out = |applied: &&Applied| !queued.contains(&applied.as_of) && !skipped.contains(&applied.as_of);
        if !is_log && differences.is_empty() {
            let left_out = ledger.iter().filter(is_left_out);
            differences.extend(left_out.map(|applied| format!("{} is out of range, or not ready", applied.extract)));
        }
        let listed = ledger.iter().map(|applied| applied.as_of).sorted().collect();
        // The times of imported extracts, and of those that the ledger has lost, are not known.
        let all_until = state.imported_to.max(state.repaired_to).unwrap_or(Micros::MIN);
        let replayed = queue.partition_point(|pending| is_log || Some(pending.as_of) <= state.as_of);
        Self { differences, moments: Moments { all_until, listed }, replayed }
    }

    /// Whether an extract of this time has been applied before. If it differs, the comparison shows that.
    pub fn covers(&self, as_of: Micros) -> bool {
        as_of <= self.moments.all_until || self.moments.listed.binary_search(&as_of).is_ok()
    }

    pub fn needs_comparison(&self) -> bool {
        !self.differences.is_empty()
    }

    /// The first few inputs that differ.
    pub fn differing_inputs(&self) -> impl Iterator<Item = String> {
        let more = self.differences.len().saturating_sub(EXAMPLES);
        let lines = self.differences.iter().take(EXAMPLES).map(|difference| format!("input: {difference}"));
        lines.chain((more > 0).then(|| format!("and {}", counted(more, "more input"))))
    }

    /// Refuses a `rebuilt` history that reads differently as of an applied extract's time, or lacks a stored version.
    pub fn compare(&self, snapshot: &Snapshot, stored: &Contents, rebuilt: &Contents, ctx: &Context) -> Result<()> {
        let scratch = ctx.scratch();
        let layout = stored.layout()?;
        let rules = Rules { check_cols: None, check_exclude_cols: Vec::new(), ..stored.state.rules.clone() };
        let mut compiled = CompiledRules::for_stored(&layout, &rules)?;
        compiled.zone = stored.state.timezone.unwrap_or(chrono_tz::UTC);
        compiled.cuts_times = stored.state.has_cut_times;
        let rebuilt_layout = if rebuilt.schema.fields().is_empty() { layout.clone() } else { rebuilt.layout()? };

        let open =
            |contents: &Contents| open_each(&contents.files, |file| DataFile::open(file, &contents.schema, &scratch));
        let columns = |within: &Layout| {
            let sources = |column: &usize| {
                let names = spellings(snapshot, layout.schema.field(*column).name());
                names.iter().filter_map(|name| types::find_field(within.schema.fields(), name)).collect()
            };
            layout.data.iter().map(sources).collect()
        };
        let before = History { layout: &layout, files: &open(stored)?, columns: columns(&layout) };
        let after = History { layout: &rebuilt_layout, files: &open(rebuilt)?, columns: columns(&rebuilt_layout) };
        let found = engine::compare(&compiled, [&before, &after], &self.moments, &scratch)?;

        let lost =
            (found.lost.count > 0).then(|| format!("{} would be gone", counted(found.lost.count, "stored version")));
        let differing = (found.differing.count > 0).then(|| {
            format!("{} would read differently as of an applied extract", counted(found.differing.count, "key"))
        });
        let cause = lost.into_iter().chain(differing).join(", and ");
        if cause.is_empty() {
            return Ok(());
        }
        let examples = if found.lost.count > 0 { found.lost } else { found.differing };
        Err(Error::refused(format!("a rebuild would lose history: {cause}"))
            .details(examples.lines().chain(self.differing_inputs()))
            .hint(
                "nothing was written; put the inputs back, or backfill into a new table by giving the snapshot another \
                 `alias`; if that history is meant to go, pass `--allow-deletes`",
            ))
    }
}

/// The warning, if any of the extracts from before the last applied one arrived late or was rewritten.
pub fn missed(
    snapshot: &Snapshot,
    state: &State,
    table: &StorePath,
    older: &[Pending],
    ctx: &Context,
) -> Result<Option<String>> {
    let ledger = state.applied(table)?;
    let ledger: HashMap<_, _> = ledger.iter().map(|applied| (applied.as_of, applied)).collect();
    let is_expected = |as_of| Some(as_of) >= state.skipped_before && Some(as_of) > state.repaired_to;
    // Retention rules delete an extract file by file. A rewrite, on the other hand, leaves a newer file.
    let has_shrunk = |applied: &Applied, now: &Pending| now.files < applied.files && now.written <= applied.written;
    let missed = older.iter().filter_map(|pending| match ledger.get(&pending.as_of) {
        None if is_expected(pending.as_of) => Some(format!("{} arrived late", pending.label)),
        Some(applied) if applied.listing_hash != pending.listing_hash && !has_shrunk(applied, pending) => {
            Some(format!("{} was rewritten", pending.label))
        }
        _ => None,
    });
    let missed = missed.collect_vec();
    if missed.is_empty() {
        return Ok(None);
    }
    let name = &snapshot.name;
    let looks_whole = |pending| half_uploads::in_listing(pending, &[], snapshot.rules.extract).is_none();
    let is_readable = older.iter().all(|pending| pending.problem.is_none() && looks_whole(pending));
    let advice = match is_readable && Inputs::check(snapshot, state, table, ctx)?.are_unchanged() {
        true => format!("`lakesnap backfill --rebuild --select {name}` does"),
        false => format!("the table keeps what it read up to {}", time::text(state.as_of.unwrap_or_default())),
    };
    let count = counted(missed.len(), "older extract");
    Ok(Some(format!("snapshot `{name}` has not taken in {count} ({}); {advice}", missed.iter().take(3).join("; "))))
}
