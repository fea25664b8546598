//! What keeps a rebuild or a replay from losing the past.
//!
//! A history's inputs are its extracts, its other sources, its config and its SQL. If they are all there and unchanged,
//! replaying them loses nothing. Otherwise the rebuilt history is compared with the stored one. A replay is asked for
//! in order to take in corrections, so it passes an extract that has changed, unless that has lost rows.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use parking_lot::Mutex;

use super::applied_files::AppliedFiles;
use super::definition::{definition, leaves};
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
const UNRECORDED: &str = "format 1 did not record the inputs of the extracts that it applied";

/// How the inputs of a stored history stand now.
pub struct Inputs {
    ledger: Vec<Applied>,
    /// The extracts and other sources that are gone or changed, in words.
    differences: Vec<String>,
    /// The extracts of a series that are there with other files, by their times, in words.
    rewritten: BTreeMap<Micros, String>,
    /// How many of a change log's files are gone.
    lost_files: usize,
    has_other_definition: bool,
    /// The times of the applied extracts that `skip` now leaves out, in whole or in part.
    skipped: HashSet<Micros>,
}

impl Inputs {
    pub fn check(snapshot: &Snapshot, state: &State, table: &StorePath, ctx: &Context) -> Result<Self> {
        Self::since(snapshot, state, table, Micros::MIN, ctx)
    }

    /// Of the extracts, or a change log's events, from a time on.
    pub fn since(snapshot: &Snapshot, state: &State, table: &StorePath, from: Micros, ctx: &Context) -> Result<Self> {
        let ledger = entries_since(state, from, table)?;
        let (sources, tables) = leaves(&snapshot.input);
        let mut listed = Vec::new();
        // The position of each series among the sources, with each of its dates.
        let mut dates = HashSet::new();
        // What `skip` leaves out can be taken in again, provided that it is still there.
        let mut unskipped = Vec::new();
        for (position, source) in sources.into_iter().enumerate() {
            let found = extract::discover(source, &ctx.stores)?;
            dates.extend(found.iter().filter_map(|listed| Some((position, listed.as_of?))));
            listed.extend(found);
            if !source.options.skip.is_empty() {
                let mut source = source.clone();
                source.options.skip.clear();
                match extract::discover(&source, &ctx.stores) {
                    Err(error) if error.kind == ErrorKind::Refused => {}
                    found => unskipped.extend(found?),
                }
            }
        }
        let skips = leaves(&snapshot.input).0.into_iter().flat_map(|source| &source.options.skip).collect_vec();
        let mut present: HashSet<_> = listed.iter().map(Listed::etag_hash).collect();
        for location in tables {
            present.insert(table_version(location, ctx)?.etag_hash);
        }
        let skippable: HashSet<_> = unskipped.iter().map(Listed::etag_hash).collect();
        let labels: HashSet<_> = listed.iter().chain(&unskipped).map(|listed| &listed.label).collect();

        let is_log = snapshot.rules.extract == ExtractKind::Changes;
        let mut differences = Vec::new();
        let mut skipped = HashSet::new();
        let mut rewritten = BTreeMap::new();
        if state.repaired_to >= Some(from) {
            differences.push("`repair` gave up the record of some inputs".to_owned());
        }
        if state.horizon > Some(from) {
            differences.push("`keep_history` has removed some of that history".to_owned());
        }
        if state.reloaded_after >= Some(from) {
            differences.push("a reload has overwritten the files of an earlier full load".to_owned());
        }
        for applied in &ledger {
            if applied.is_import() {
                differences.push(format!("the history imported from {} cannot be replayed", applied.extract));
            } else if applied.definition.is_empty() {
                differences.push(UNRECORDED.to_owned());
                let is_there = listed.iter().chain(&unskipped).any(|listed| listed.as_of == Some(applied.as_of));
                differences.extend((!is_there && !is_log).then(|| format!("{} is gone", applied.extract)));
            }
            for (position, input) in
                applied.inputs.iter().enumerate().filter(|(_, input)| !present.contains(&input.etag_hash))
            {
                let fate = if labels.contains(&input.label) { "has changed" } else { "is gone or has changed" };
                let words = format!("{} {fate}", input.label);
                let is_dated_under_skip = || skips.iter().any(|entry| time::parse(entry) == Some(applied.as_of));
                if skippable.contains(&input.etag_hash) || from > Micros::MIN && is_dated_under_skip() {
                    skipped.insert(applied.as_of);
                } else if dates.contains(&(position, applied.as_of)) {
                    rewritten.insert(applied.as_of, words);
                } else {
                    differences.push(words);
                }
            }
        }
        if is_log && matches!(snapshot.input, Input::Query(_)) {
            differences.push("the SQL saw the files of each run apart, and a rebuild gives it all at once".to_owned());
        }
        let mut lost_files = 0;
        if is_log {
            let logs = listed.into_iter().chain(unskipped).map(Listed::into_log).collect_vec();
            let changed;
            (changed, lost_files) = AppliedFiles::read(Some(state), table)?.differences(&logs, from, state, table)?;
            differences.extend(changed);
        }
        let has_other_definition = has_other_definition(snapshot, &ledger);
        let differences = differences.into_iter().unique().collect();
        let mut inputs = Self { ledger, differences, rewritten, lost_files, has_other_definition, skipped };
        inputs.differences.extend(inputs.lost_files());
        Ok(inputs)
    }

    /// The same, for a change log whose entries from `from` on have been taken out of its `stored` ledger.
    pub fn with_entries_of(self, snapshot: &Snapshot, stored: &State, from: Micros, table: &StorePath) -> Result<Self> {
        let ledger = entries_since(stored, from, table)?;
        Ok(Self { has_other_definition: has_other_definition(snapshot, &ledger), ledger, ..self })
    }

    pub fn lost_files(&self) -> Option<String> {
        (self.lost_files > 0).then(|| format!("the log has lost {}", counted(self.lost_files, "applied file")))
    }

    /// The times of the applied extracts that `skip` now leaves out, oldest first.
    pub fn skipped(&self) -> Vec<Micros> {
        self.skipped.iter().copied().sorted().collect()
    }

    /// Whether a rebuild would find every extract as it was applied.
    pub fn are_all_there(&self) -> bool {
        self.differences.is_empty() && self.rewritten.is_empty()
    }

    /// Whether a hint may recommend a replay.
    pub fn can_be_replayed(&self) -> bool {
        self.differences.iter().all(|words| words == UNRECORDED) && !self.has_other_definition
    }
}

fn entries_since(state: &State, from: Micros, table: &StorePath) -> Result<Vec<Applied>> {
    let mut ledger = state.applied(table)?;
    ledger.retain(|applied| from <= if applied.is_log { applied.latest_event() } else { applied.as_of });
    Ok(ledger)
}

fn has_other_definition(snapshot: &Snapshot, ledger: &[Applied]) -> bool {
    let definition = definition(snapshot);
    ledger.iter().any(|applied| !applied.definition.is_empty() && applied.definition != definition)
}

/// A rebuild's account of the history that it replaces.
pub struct Guard {
    /// The inputs that differ, in words. With none, the results need not be compared.
    differences: Mutex<Vec<String>>,
    /// The extracts that are taken as corrections, by their times, with the rows that each had.
    corrected: BTreeMap<Micros, usize>,
    moments: Moments,
    /// How many of the queue's extracts lie within the stored history.
    pub replayed: usize,
}

impl Guard {
    pub fn new(
        inputs: Inputs,
        state: &State,
        queue: &[Pending],
        is_log: bool,
        is_cut: bool,
        accepts_corrections: bool,
    ) -> Self {
        let Inputs { ledger, mut differences, rewritten, has_other_definition, skipped, .. } = inputs;
        let is_corrected = |applied: &&Applied| accepts_corrections && rewritten.contains_key(&applied.as_of);
        let corrected =
            ledger.iter().filter(is_corrected).map(|applied| (applied.as_of, applied.provenance.rows)).collect();
        differences.extend(rewritten.into_values().filter(|_| !accepts_corrections));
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
        Self { differences: differences.into(), corrected, moments: Moments { all_until, listed }, replayed }
    }

    /// Whether an extract of this time has been applied before. If it differs, the comparison shows that.
    pub fn covers(&self, as_of: Micros) -> bool {
        let was_applied = as_of <= self.moments.all_until || self.moments.listed.binary_search(&as_of).is_ok();
        was_applied && !self.corrected.contains_key(&as_of)
    }

    /// Hears of a replayed extract. One that has lost rows may have been cut short, and not corrected.
    pub fn observe(&self, applied: &Applied) {
        let rows = applied.provenance.rows;
        if let Some(before) = self.corrected.get(&applied.as_of).filter(|before| **before > rows) {
            self.differences.lock().push(format!(
                "{} has {} where it had {before}",
                applied.extract,
                counted(rows, "row")
            ));
        }
    }

    pub fn needs_comparison(&self) -> bool {
        !self.differences.lock().is_empty()
    }

    /// The first few inputs that differ.
    pub fn differing_inputs(&self) -> impl Iterator<Item = String> {
        let differences = self.differences.lock().clone();
        let more = differences.len().saturating_sub(EXAMPLES);
        let lines = differences.into_iter().take(EXAMPLES).map(|difference| format!("input: {difference}"));
        lines.chain((more > 0).then(|| format!("and {}", counted(more, "more input"))))
    }

    /// Refuses a `rebuilt` history that reads differently as of an applied extract's time, or lacks a stored version.
    pub fn compare(&self, snapshot: &Snapshot, stored: &Contents, rebuilt: &Contents, ctx: &Context) -> Result<()> {
        let scratch = ctx.scratch();
        let layout = stored.layout()?;
        // Overwritten values are not history.
        let overwritten =
            CompiledRules::new(&layout, &snapshot.rules, chrono_tz::UTC, 0).map(|compiled| compiled.overwritten);
        let rules = Rules {
            check_cols: None,
            check_exclude_cols: overwritten.unwrap_or_default(),
            ..stored.state.rules.clone()
        };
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
