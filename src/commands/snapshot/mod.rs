//! `snapshot` and `backfill`: apply each pending extract, oldest first.
//!
//! [`pending_extracts`] says which extracts those are, and a [`Merge`] takes them in. The two commands differ only in how many
//! extracts go into one job of the engine, and so into one commit. A [`replay`] or a rebuild commits once, at the end.

mod against_source;
mod applied_files;
mod change_limits;
mod definition;
mod half_uploads;
mod key_change;
mod late_extracts;
pub(super) mod masks;
mod merge;
mod pending_extracts;
mod rebuild_guard;
mod renames;
mod replay;
mod schema_evolution;
mod truncated_field;

use std::time::Instant;

use serde::Serialize;

pub use self::against_source::against_source;
pub use self::definition::{define, queries};
use self::late_extracts::LateExtracts;
pub use self::masks::Masked;
use self::merge::{Merge, Opened, Verdict};
use self::pending_extracts::Pending;
pub use self::replay::Replayed;
use super::{cluster, conflict_retry};
use crate::catalog;
use crate::context::Context;
use crate::extract;
use crate::history::relations::Pick;
use crate::model::{Endpoint, Error, ErrorKind, Event, Micros, OnLateData, Result, Snapshot, counted, time};
use crate::parallel::alongside;
use crate::storage::StorePath;
use crate::table::{self, Applied, Contents, Operation, Table, Transaction};

/// A backfill commits after this many extracts, or after this many rows once it has the fewer.
const GROUP_EXTRACTS: std::ops::Range<usize> = 8..64;
const GROUP_ROWS: usize = 64_000_000;
/// Dead files are worth a hint when they are this many times the live ones, and this large.
const VACUUM_RATIO: u64 = 8;
const VACUUM_BYTES: u64 = 64 << 20;

/// How to run a snapshot.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The moment that a single extract describes, or where a series stops. The default is the clock, or no end.
    pub as_of: Option<Micros>,
    /// Counts what would change, and commits nothing.
    pub dry_run: bool,
    /// Accepts more deletes than `max_deletes` does, and a rebuild that loses history.
    pub allow_deletes: bool,
    /// Accepts more changes than `max_changes` does.
    pub allow_changes: bool,
    /// Accepts an extract that looks half uploaded.
    pub allow_incomplete: bool,
    /// Fails if no extract is new.
    pub require_new: bool,
    /// Applies many extracts in each commit.
    pub backfill: bool,
    /// Passes over the extracts of a series before this time.
    pub from: Option<Micros>,
    /// Replays the whole series, and replaces the table in one commit.
    pub rebuild: bool,
    /// Undoes the extracts from this time on, or a change log's events, and applies them as they are now, in one commit.
    pub replay_from: Option<Micros>,
    /// The scheduler of a cluster to run on. It needs the cargo feature `cluster`.
    pub cluster: Option<Endpoint>,
}

impl Options {
    fn is_replay(&self) -> bool {
        self.rebuild || self.replay_from.is_some()
    }
}

/// One extract that was applied, or in a dry run would be.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What it did, as the table's ledger records it.
    #[serde(flatten)]
    pub applied: Applied,
    /// How long it took. Extracts of one commit share its time evenly.
    pub seconds: f64,
}

/// What a run did.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    /// The extracts that were applied, oldest first. Empty if none was new.
    pub extracts: Vec<Report>,
    /// The table's version afterwards.
    pub version: Option<u64>,
    /// Why an extract has to wait, if one does.
    pub waiting: Option<String>,
    /// What a replay did to the stored versions, if there was one.
    pub replayed: Option<Replayed>,
    /// What new masks did to the stored history, if there were any.
    pub masked: Option<Masked>,
    /// Advice on upkeep.
    pub hint: Option<String>,
}

/// `gate` sees each extract first, and its error stops the run there. `on_applied` hears of each one once it is committed.
pub fn run(
    snapshot: &Snapshot,
    options: &Options,
    ctx: &Context,
    gate: &dyn Fn(&Pick) -> Result<()>,
    on_applied: &mut dyn FnMut(&Report),
) -> Result<Summary> {
    let mut apply = || {
        options.cluster.iter().try_for_each(|_| cluster::require_feature())?;
        table::check_properties(&snapshot.table_properties)?;
        let place = ctx.stores.place(&snapshot.table)?;
        let mut summary = Summary::default();
        let counts_versions = options.replay_from.is_some();
        let ran =
            Run { snapshot, options, ctx, gate, on_applied, place: &place, summary: &mut summary, counts_versions }
                .run();
        // The extracts before a refused one may have changed the columns.
        let has_work = !options.dry_run && (ran.is_ok() || !summary.extracts.is_empty());
        let registered = if has_work { catalog::register(snapshot, &place) } else { Ok(()) };
        ran.and(registered)?;
        if options.require_new && summary.extracts.is_empty() {
            return Err(Error::refused("no extract is new, and `--require-new` asks for one")
                .details(summary.waiting)
                .hint("check that the job which writes the extracts has run"));
        }
        Ok(summary)
    };
    apply().map_err(|error| error.within(format_args!("snapshot `{}`", snapshot.name)))
}

struct Run<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    gate: &'a dyn Fn(&Pick) -> Result<()>,
    on_applied: &'a mut dyn FnMut(&Report),
    place: &'a StorePath,
    summary: &'a mut Summary,
    /// Whether a replay says what it did to the versions. For a rebuild, that would mean joining two whole tables.
    counts_versions: bool,
}

impl Run<'_> {
    fn run(&mut self) -> Result<()> {
        let place = self.place;
        if !self.options.dry_run {
            self.summary.masked = masks::commit_new(self.snapshot, place, self.ctx)?;
        }
        if self.options.is_replay() {
            return conflict_retry::on_conflict(place, |version| self.replay_or_create(version));
        }
        let Some(from) = conflict_retry::on_conflict(place, |version| self.attempt(version, true))? else {
            return Ok(());
        };
        // A flag that accepts a loss was given for the new extracts.
        let options = Options { replay_from: Some(from), allow_deletes: false, ..self.options.clone() };
        let replay = |run: &mut Run| {
            run.counts_versions = true;
            conflict_retry::on_conflict(place, |version| run.replay_or_create(version))
        };
        match self.with_options(&options, replay) {
            // The new extracts must not wait for the old ones to be mended.
            Err(error) if error.kind == ErrorKind::Refused => {
                let name = &self.snapshot.name;
                let cause = std::iter::once(error.message)
                    .chain(error.details.into_iter().take(1))
                    .collect::<Vec<_>>()
                    .join(": ");
                self.ctx.warn(format!("snapshot `{name}` could not replay from {}: {cause}", time::text(from)));
                conflict_retry::on_conflict(place, |version| self.attempt(version, false)).map(drop)
            }
            replayed => replayed,
        }
    }

    fn with_options<T>(&mut self, options: &Options, work: impl FnOnce(&mut Run) -> T) -> T {
        let Self { snapshot, ctx, gate, place, counts_versions, .. } = *self;
        work(&mut Run {
            snapshot,
            options,
            ctx,
            gate,
            on_applied: self.on_applied,
            place,
            summary: self.summary,
            counts_versions,
        })
    }

    fn replay_or_create(&mut self, version: &mut Option<u64>) -> Result<()> {
        self.summary.version = *version;
        match *version {
            Some(latest) => self.replay(Table::open_at(self.place, latest)?, version),
            None if self.options.replay_from.is_some() => Err(Table::missing(self.place)),
            None => self.attempt(version, false).map(drop),
        }
    }

    /// Applies the new extracts. If it `may_replay`, it gives the time from which late data calls for that.
    fn attempt(&mut self, version: &mut Option<u64>, may_replay: bool) -> Result<Option<Micros>> {
        let Self { snapshot, options, ctx, place, .. } = *self;
        let open = || version.map(|version| Table::open_at(place, version)).transpose();
        // Most runs of most snapshots find nothing new, and need not replay the log.
        let peek = || version.map(|version| table::peek(place, version)).transpose();
        let (peeked, listings) = alongside(peek, || pending_extracts::list(snapshot, ctx));
        let (state, table) = match peeked?.flatten() {
            Some(state) => (Some(state), None),
            None => open().map(|table| (table.as_ref().map(|table| table.contents.state.clone()), table))?,
        };
        let queue =
            listings.and_then(|found| pending_extracts::find(snapshot, found, options, ctx, place, state.as_ref()));
        if version.is_none() && !queue.as_ref().is_ok_and(|queue| !queue.extracts.is_empty()) {
            // Otherwise, starting the table would show that it has lost its log.
            table::latest_version(place)?;
        }
        let queue = queue?;
        self.summary.version = *version;
        self.summary.waiting.clone_from(&queue.waiting);
        let tries_masks = options.dry_run && version.is_some() && masks::specs(snapshot).next().is_some();
        let is_idle = queue.extracts.is_empty() && (queue.file_records.is_empty() || options.dry_run) && !tries_masks;

        // Each of these waits for a store.
        let open_footers = || {
            for (source, listed) in queue.extracts.iter().take(1).flat_map(|pending| &pending.pick.extracts) {
                extract::open_footers(source, listed, &ctx.scratch());
            }
        };
        let find_late = || state.as_ref().map(|state| LateExtracts::find(snapshot, state, place, &queue)).transpose();
        let begin = || {
            let table = || table.map_or_else(open, |table| Ok(Some(table)));
            (!is_idle).then(|| Self::begin(table()?, options, ctx, place)).transpose()
        };
        let ((), (late, begun)) = alongside(open_footers, || alongside(find_late, begin));
        let late = late?.unwrap_or_default();
        if let Some(state) = &state {
            if may_replay && let Some(from) = late.replay_from(snapshot, state, place, ctx)? {
                return Ok(Some(from));
            }
            late.report(snapshot, state, place, ctx)?;
            late_extracts::skipped_too_late(snapshot, state, place, ctx)?
                .into_iter()
                .for_each(|warning| ctx.warn(warning));
        }
        let replays_events = may_replay && snapshot.on_late_data == OnLateData::Replay && !options.dry_run;
        let Some((_folder, mut transaction)) = begun? else {
            return Ok(state.and_then(|state| state.late_events_from).filter(|_| replays_events));
        };
        if tries_masks {
            self.summary.masked = masks::try_new(snapshot, &mut transaction, ctx)?;
            if queue.extracts.is_empty() {
                return Ok(None);
            }
        }
        late.note_touched(&mut transaction.contents.state, place)?;
        if queue.extracts.is_empty() {
            // Without their new records, files that were only touched would be read again by every run.
            transaction.contents.state.applied_files.append(&queue.file_records);
            transaction.contents.state.applied_files_lost_to = None;
            *version = Some(transaction.commit(Operation::Snapshot)?.version);
            self.summary.version = *version;
            return Ok(None);
        }
        let mut merge = Merge::new(snapshot, options, ctx, transaction, None)?;
        merge.join_aliased_columns()?;
        match options.dry_run {
            true => self.dry_run(&mut merge, &queue.extracts)?,
            false => self.apply(&mut merge, &queue.extracts, version)?,
        }
        Ok(merge.contents().state.late_events_from.filter(|_| replays_events))
    }

    /// A dry run writes to a temporary folder, which lasts as long as its guard.
    fn begin(
        table: Option<Table>,
        options: &Options,
        ctx: &Context,
        place: &StorePath,
    ) -> Result<(Option<tempfile::TempDir>, Transaction)> {
        let transaction = match table {
            Some(table) => Transaction::update(table, ctx.now)?,
            None => Transaction::create(place, ctx.now)?,
        };
        // Executors cannot reach a temporary folder, so there a dry run's files go to the table's, and are deleted again.
        if !options.dry_run || cluster::is_distributed(options.cluster.as_ref(), ctx) {
            return Ok((None, transaction));
        }
        let (guard, folder) = ctx.temporary_folder()?;
        Ok((Some(guard), transaction.writing_to(&folder)))
    }

    /// The most extracts that one job takes.
    fn group_size(&self) -> usize {
        if self.options.backfill { GROUP_EXTRACTS.end } else { 1 }
    }

    fn apply(&mut self, merge: &mut Merge, mut queue: &[Pending], version: &mut Option<u64>) -> Result<()> {
        let mut most = self.group_size();
        while !queue.is_empty() {
            let mut reports = self.take_group(merge, &mut queue, &mut most, true)?;
            while self.options.rebuild && !queue.is_empty() {
                reports.extend(self.take_group(merge, &mut queue, &mut most, true)?);
            }
            if !reports.is_empty() {
                self.commit(merge, reports, version)?;
            }
        }
        Ok(())
    }

    /// `reports` are of the extracts that the merge holds.
    fn commit(&mut self, merge: &mut Merge, reports: Vec<Report>, version: &mut Option<u64>) -> Result<()> {
        let started = Instant::now();
        // Format 1 did not record how its last extract arrived.
        let is_upgraded = merge.base().is_some_and(|base| base.state.delivery.is_none());
        let table = merge.commit()?;
        *version = Some(table.version);
        self.summary.version = *version;
        self.summary.hint = clean_up_hint(&table.contents, is_upgraded).or(self.summary.hint.take());
        let share = started.elapsed().as_secs_f64() / reports.len().max(1) as f64;
        reports.into_iter().for_each(|report| self.report(Report { seconds: report.seconds + share, ..report }));
        Ok(())
    }

    /// Later extracts depend on earlier ones, so all but the last are written after all.
    fn dry_run(&mut self, merge: &mut Merge, mut queue: &[Pending]) -> Result<()> {
        let mut most = self.group_size();
        let mut refusals = Vec::new();
        while !queue.is_empty() {
            let writes = queue.len() > 1;
            match self.take_group(merge, &mut queue, &mut most, writes) {
                Ok(reports) => reports.into_iter().for_each(|report| self.report(report)),
                Err(error) if self.options.backfill && error.kind == ErrorKind::Refused => {
                    refusals.push(error);
                    queue = &queue[1..];
                    most = GROUP_EXTRACTS.start;
                }
                Err(error) => return Err(error),
            }
        }
        if refusals.len() < 2 {
            return refusals.pop().map_or(Ok(()), Err);
        }
        let lines = refusals.iter().flat_map(|error| error.to_string().lines().map(str::to_owned).collect::<Vec<_>>());
        Err(Error::refused(format!("{} would be refused", counted(refusals.len(), "extract"))).details(lines))
    }

    /// Applies the first few of the queue in one job. If that is refused it halves `most`, until the culprit stands alone.
    /// An extract that has to wait ends the queue.
    fn take_group(
        &mut self,
        merge: &mut Merge,
        queue: &mut &[Pending],
        most: &mut usize,
        writes: bool,
    ) -> Result<Vec<Report>> {
        let started = Instant::now();
        let first = &queue[0];
        if let Some(reason) = merge.doubt_listing(first, None).filter(|_| first.problem.is_none()) {
            merge.check_deletes(first, &reason)?;
            return self.hold(queue, &reason);
        }
        let mut group = self.open_group(merge, &queue[..queue.len().min(*most)])?;
        let applied = loop {
            match merge.apply(&group, writes) {
                Ok(Verdict::Applied(applied)) => break applied,
                Ok(Verdict::Incomplete(reason)) if group.len() == 1 => return self.hold(queue, &reason),
                Err(error) if error.kind != ErrorKind::Refused || group.len() == 1 => return Err(error),
                _ => {
                    *most = group.len() / 2;
                    group.truncate(*most);
                }
            }
        };
        *queue = &queue[group.len()..];
        let seconds = started.elapsed().as_secs_f64() / group.len() as f64;
        Ok(applied.into_iter().map(|applied| Report { applied, seconds }).collect())
    }

    /// Makes the queue's first extract wait, or refuses it, since it looks half uploaded.
    fn hold(&mut self, queue: &mut &[Pending], reason: &str) -> Result<Vec<Report>> {
        let cause = half_uploads::hold(&queue[0], reason, self.ctx.now)?;
        let name = &self.snapshot.name;
        self.ctx.warn(format!("snapshot `{name}` waits: {cause}; if it is whole, run once with `--allow-incomplete`"));
        self.summary.waiting = Some(cause);
        *queue = &[];
        Ok(Vec::new())
    }

    fn open_group<'p>(&self, merge: &Merge, candidates: &'p [Pending]) -> Result<Vec<Opened<'p>>> {
        let mut group: Vec<Opened> = Vec::new();
        let mut rows = 0;
        for pending in candidates {
            let is_full = group.len() >= GROUP_EXTRACTS.start && rows >= GROUP_ROWS;
            let is_barred = |last: &Opened| last.stands_alone || merge.doubt_listing(pending, Some(last)).is_some();
            if is_full || group.last().is_some_and(is_barred) {
                break;
            }
            (self.ctx.observer)(Event::Note(format!("reading {}", pending.label)));
            let checked = pending.problem.clone().map_or_else(|| (self.gate)(&pending.pick), Err);
            let fits = |opened: &Opened| {
                group.first().is_none_or(|first| first.layout.schema == opened.layout.schema && !opened.must_lead())
            };
            match checked.and_then(|()| merge.open(pending, group.last())) {
                Ok(opened) if fits(&opened) => {
                    rows += opened.extract.rows();
                    group.push(opened);
                }
                Err(error) if group.is_empty() => return Err(error),
                // It will head the next group, once the extracts before it are safe.
                _ => break,
            }
        }
        Ok(group)
    }

    fn report(&mut self, report: Report) {
        (self.on_applied)(&report);
        self.summary.extracts.push(report);
    }
}

fn clean_up_hint(contents: &Contents, is_upgraded: bool) -> Option<String> {
    let dead = contents.state.dead_bytes;
    let live = contents.files.iter().map(table::FileEntry::size).sum::<u64>();
    (!contents.cleans_up() && (is_upgraded || dead > VACUUM_BYTES.max(VACUUM_RATIO * live))).then(|| {
        let dead = bytesize::ByteSize(dead);
        let live = bytesize::ByteSize(live);
        format!("replaced files take {dead} beside the table's {live}; `lakesnap vacuum` deletes them, and each run does once \
             `table_properties` has `delta.deletedFileRetentionDuration: interval 7 days`")
    })
}
