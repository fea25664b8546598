//! `snapshot` and `backfill`: apply each pending extract, oldest first.
//!
//! [`pending`] says which extracts those are, and a [`Draft`] takes them in. The two commands differ only in how many
//! extracts go into one job of the engine, and so into one commit. A rebuild commits once, at the end.

mod columns;
mod definition;
mod draft;
mod key_change;
mod log_files;
mod pending;
mod replay;

use std::time::Instant;

use serde::Serialize;

use self::draft::{Draft, Opened};
use self::pending::Pending;
use super::relations::Pick;
use super::{Context, cluster, retry};
use crate::engine::Output;
use crate::model::{Endpoint, Error, ErrorKind, Event, Micros, Result, Snapshot, counted};
use crate::storage::Place;
use crate::table::{self, Applied, Contents, Table};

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
    /// Accepts more deletes than `max_deletes` does.
    pub allow_deletes: bool,
    /// Fails if no extract is new.
    pub require_new: bool,
    /// Applies many extracts in each commit.
    pub backfill: bool,
    /// Passes over the extracts of a series before this time.
    pub from: Option<Micros>,
    /// Replays the whole series, and replaces the table in one commit.
    pub rebuild: bool,
    /// The scheduler of a cluster to run on. It needs the cargo feature `cluster`.
    pub cluster: Option<Endpoint>,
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
        table::check_properties(&snapshot.table_properties)
            .map_err(|error| Error { kind: ErrorKind::Config, ..error })?;
        let place = ctx.stores.place(&snapshot.table)?;
        let mut run = Run { snapshot, options, ctx, gate, on_applied, place: &place, summary: Summary::default() };
        retry::on_conflict(&place, |version| run.attempt(version))?;
        if options.require_new && run.summary.extracts.is_empty() {
            return Err(Error::refused("no extract is new, and `--require-new` asks for one")
                .details(run.summary.waiting)
                .hint("check that the job which writes the extracts has run"));
        }
        Ok(run.summary)
    };
    apply().map_err(|error| error.within(format_args!("snapshot `{}`", snapshot.name)))
}

struct Run<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    gate: &'a dyn Fn(&Pick) -> Result<()>,
    on_applied: &'a mut dyn FnMut(&Report),
    place: &'a Place,
    summary: Summary,
}

impl Run<'_> {
    fn attempt(&mut self, version: &mut Option<u64>) -> Result<()> {
        let (snapshot, options, ctx, place) = (self.snapshot, self.options, self.ctx, self.place);
        let open = || version.map(|version| Table::open_at(place, version)).transpose();
        // Most runs of most snapshots find nothing new, and need not replay the log.
        let (state, mut table) = match version.map(|version| table::peek(place, version)).transpose()?.flatten() {
            Some(state) => (Some(state), None),
            None => open().map(|table| (table.as_ref().map(|table| table.contents.state.clone()), table))?,
        };
        let queue = pending::find(snapshot, options, ctx, place, state.as_ref())?;
        (self.summary.version, self.summary.waiting) = (*version, queue.waiting);
        if queue.extracts.is_empty() {
            return Ok(());
        }
        if table.is_none() {
            table = open()?;
        }
        match &table {
            Some(table) => table.check_writable()?,
            None => check_vacant(place)?,
        }
        let draft = Draft::new(snapshot, options, ctx, place, table)?;
        if options.dry_run {
            self.rehearse(draft, &queue.extracts)
        } else {
            self.apply(draft, &queue.extracts, version)
        }
    }

    fn apply(&mut self, mut draft: Draft, mut queue: &[Pending], version: &mut Option<u64>) -> Result<()> {
        let mut most = if self.options.backfill { GROUP_EXTRACTS.end } else { 1 };
        while !queue.is_empty() {
            let (output, mut reports) = (Output::new(self.place, self.ctx.now), Vec::new());
            while !queue.is_empty() && (reports.is_empty() || self.options.rebuild) {
                reports.extend(self.take_group(&mut draft, &mut queue, &mut most, Some(&output))?);
                output.prune(draft.files());
            }
            let started = Instant::now();
            let table = output.hand_over(|| draft.commit())?;
            (*version, self.summary.version, self.summary.hint) =
                (Some(table.version), Some(table.version), vacuum_hint(&table.contents));
            let share = started.elapsed().as_secs_f64() / reports.len() as f64;
            reports.into_iter().for_each(|report| self.report(Report { seconds: report.seconds + share, ..report }));
        }
        Ok(())
    }

    /// Later extracts depend on earlier ones, so all but the last are written after all, to a temporary folder.
    /// Executors cannot reach that, so theirs go to the table's folder, and are deleted again.
    fn rehearse(&mut self, mut draft: Draft, mut queue: &[Pending]) -> Result<()> {
        let (_guard, folder) = self.ctx.temporary_folder()?;
        let output = Output::new(if self.options.cluster.is_some() { self.place } else { &folder }, self.ctx.now);
        let (mut most, mut refusals) = (if self.options.backfill { GROUP_EXTRACTS.end } else { 1 }, Vec::new());
        while !queue.is_empty() {
            let needed = (queue.len() > 1).then_some(&output);
            match self.take_group(&mut draft, &mut queue, &mut most, needed) {
                Ok(reports) => reports.into_iter().for_each(|report| self.report(report)),
                Err(error) if self.options.backfill && error.kind == ErrorKind::Refused => {
                    refusals.push(error);
                    (queue, most) = (&queue[1..], GROUP_EXTRACTS.start);
                }
                Err(error) => return Err(error),
            }
            output.prune(draft.files());
        }
        if refusals.len() < 2 {
            return refusals.pop().map_or(Ok(()), Err);
        }
        let lines = refusals.iter().flat_map(|error| error.to_string().lines().map(str::to_owned).collect::<Vec<_>>());
        Err(Error::refused(format!("{} would be refused", counted(refusals.len(), "extract"))).details(lines))
    }

    /// Applies the first few of the queue in one job. If that is refused it halves `most`, until the culprit stands alone.
    fn take_group(
        &self,
        draft: &mut Draft,
        queue: &mut &[Pending],
        most: &mut usize,
        output: Option<&Output>,
    ) -> Result<Vec<Report>> {
        let started = Instant::now();
        let mut group = self.open_group(draft, &queue[..queue.len().min(*most)])?;
        let applied = loop {
            match draft.apply(&group, output) {
                Err(error) if error.kind == ErrorKind::Refused && group.len() > 1 => {
                    *most = group.len() / 2;
                    group.truncate(*most);
                }
                applied => break applied?,
            }
        };
        *queue = &queue[group.len()..];
        let seconds = started.elapsed().as_secs_f64() / group.len() as f64;
        Ok(applied.into_iter().map(|applied| Report { applied, seconds }).collect())
    }

    fn open_group<'p>(&self, draft: &Draft, candidates: &'p [Pending]) -> Result<Vec<Opened<'p>>> {
        let (mut group, mut rows) = (Vec::<Opened>::new(), 0);
        for pending in candidates {
            if group.len() >= GROUP_EXTRACTS.start && rows >= GROUP_ROWS
                || group.last().is_some_and(|last| last.stands_alone)
            {
                break;
            }
            (self.ctx.observer)(Event::Note(format!("reading {}", pending.label)));
            let checked = pending.problem.clone().map_or_else(|| (self.gate)(&pending.pick), Err);
            match checked.and_then(|()| draft.open(pending, group.last())) {
                Ok(opened) if group.first().is_none_or(|first| first.layout.schema == opened.layout.schema) => {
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

/// `vacuum` would take any Parquet file in a table's folder for a dead one.
pub(super) fn check_vacant(place: &Place) -> Result<()> {
    let is_ours = |name: &str| name.starts_with(['_', '.']) || table::FileEntry::is_own_name(name);
    match place.list()?.iter().map(|file| file.place.relative_to(place)).find(|name| !is_ours(name)) {
        Some(name) => Err(Error::refused(format!("{place} is not a lakesnap table, and is not empty: it holds `{name}`"))
            .hint("nothing was written; give the table a folder of its own, or take over dbt's history with `lakesnap import`")),
        None => Ok(()),
    }
}

fn vacuum_hint(contents: &Contents) -> Option<String> {
    let (dead, live) = (contents.state.dead_bytes, contents.files.iter().map(table::FileEntry::size).sum::<u64>());
    (dead > VACUUM_BYTES.max(VACUUM_RATIO * live)).then(|| {
        let (dead, live) = (bytesize::ByteSize(dead), bytesize::ByteSize(live));
        format!("replaced files take {dead} beside the table's {live}; `lakesnap vacuum` deletes them")
    })
}
