//! Which extracts a snapshot has yet to apply. Only listings and the table's state are read.

use std::collections::HashMap;

use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

use super::{Options, log_files};
use crate::extract::{self, Completeness, Listed};
use crate::model::{
    Error, ExtractKind, Input, Location, Micros, Query, Relation, Result, Snapshot, Source, counted, time,
};
use crate::ops::Context;
use crate::ops::relations::Pick;
use crate::scd::CLOCK_TOLERANCE;
use crate::storage::Place;
use crate::table::{State, latest_version};

pub struct Pending {
    pub as_of: Micros,
    pub label: String,
    pub identity: String,
    pub outline: String,
    /// What each source reads.
    pub pick: Pick,
    /// For a change log, what to add to the record of applied files.
    pub file_records: Vec<u8>,
    /// Why it will be refused when its turn comes.
    pub problem: Option<Error>,
}

#[derive(Default)]
pub struct Queue {
    pub extracts: Vec<Pending>,
    pub waiting: Option<String>,
}

fn digest(value: &impl serde::Serialize) -> String {
    format!("{:032x}", xxh3_128(&serde_json::to_vec(value).unwrap_or_default()))
}

/// The sources and the snapshots' tables that an input reads, each once.
fn leaves(input: &Input) -> (Vec<&Source>, Vec<&Location>) {
    let (mut sources, mut tables) = (Vec::new(), Vec::new());
    match input {
        Input::Source(source) => sources.push(source.as_ref()),
        Input::Query(query) => {
            for relation in queries(query).into_iter().flat_map(|query| query.relations.values()) {
                match relation {
                    Relation::Source(source) if !sources.contains(&source.as_ref()) => sources.push(source),
                    Relation::Snapshot(table) if !tables.contains(&table) => tables.push(table),
                    _ => {}
                }
            }
        }
    }
    (sources, tables)
}

fn queries(query: &Query) -> Vec<&Query> {
    let models = query
        .relations
        .values()
        .filter_map(|relation| if let Relation::Model(model) = relation { Some(model) } else { None });
    std::iter::once(query).chain(models.flat_map(queries)).collect()
}

/// The zone of the snapshot's zoneless times, where its sources agree on one.
pub fn timezone(snapshot: &Snapshot) -> Option<chrono_tz::Tz> {
    leaves(&snapshot.input).0.iter().map(|source| source.options.timezone).all_equal_value().ok().flatten()
}

/// A hash of whatever decides how an extract becomes history. Where the extracts are, and which of them count, does not.
pub fn definition(snapshot: &Snapshot) -> String {
    let reading = leaves(&snapshot.input).0.into_iter().map(|source| {
        let options = crate::model::ReadOptions {
            ready_marker: None,
            manifest: None,
            skip: Vec::new(),
            ..source.options.clone()
        };
        (options, source.columns.iter().filter(|c| c.data_type.is_some() || !c.aliases.is_empty()).collect_vec())
    });
    let sql = match &snapshot.input {
        Input::Source(_) => Vec::new(),
        Input::Query(query) => queries(query).into_iter().map(|query| &query.sql).collect(),
    };
    digest(&(&snapshot.rules, reading.collect_vec(), sql, snapshot.deletion_vectors, &snapshot.table_properties))
}

pub fn find(
    snapshot: &Snapshot,
    options: &Options,
    ctx: &Context,
    table: &Place,
    state: Option<&State>,
) -> Result<Queue> {
    let (sources, tables) = leaves(&snapshot.input);
    let listings: Vec<_> =
        sources.iter().map(|source| Ok((*source, extract::discover(source, &ctx.stores)?))).collect::<Result<_>>()?;
    let is_series = sources.iter().any(|source| source.is_series());
    let finder = Finder { snapshot, options, ctx, table, state };
    let mut queue = match snapshot.rules.extract {
        ExtractKind::Changes => finder.log(listings)?,
        _ if is_series => finder.series(&listings)?,
        _ if options.rebuild || options.from.is_some() => {
            return Err(Error::config("only a series or a change log can be replayed")
                .hint("put `{as_of}` in the location where the extracts' dates are"));
        }
        _ => finder.single(&listings, &tables)?,
    };
    for pending in queue.extracts.iter_mut().filter(|pending| pending.as_of > ctx.now.saturating_add(CLOCK_TOLERANCE)) {
        let (label, as_of) = (&pending.label, time::text(pending.as_of));
        pending.problem = Some(
            Error::refused(format!("the time of {label}, {as_of}, is more than two days past the clock"))
                .hint("nothing was written; correct `--as-of` or the extract's name, or list it under `skip`"),
        );
    }
    Ok(queue)
}

struct Finder<'a> {
    snapshot: &'a Snapshot,
    options: &'a Options,
    ctx: &'a Context,
    table: &'a Place,
    state: Option<&'a State>,
}

type Listing<'a> = (&'a Source, Vec<Listed>);

impl Finder<'_> {
    /// What the sources hold at `as_of`. In a series, only the dated ones say whether the extract is the same.
    fn pending(&self, as_of: Micros, chosen: Vec<(&Source, Listed)>) -> Pending {
        let is_dated = chosen.iter().any(|(_, listed)| listed.as_of.is_some());
        let telling = || chosen.iter().map(|(_, listed)| listed).filter(|listed| listed.as_of.is_some() == is_dated);
        let problem = chosen.iter().find_map(|(_, listed)| listed.require_complete().err());
        Pending {
            as_of,
            label: if chosen.is_empty() {
                "its SQL".to_owned()
            } else {
                telling().map(|listed| &listed.label).join(" and ")
            },
            identity: digest(&telling().map(Listed::identity).collect_vec()),
            outline: digest(&telling().map(Listed::outline).collect_vec()),
            pick: Pick {
                as_of: Some(as_of),
                extracts: chosen.iter().map(|(source, listed)| ((*source).clone(), listed.clone())).collect(),
            },
            file_records: Vec::new(),
            problem,
        }
    }

    fn is_applied(&self, pending: &Pending) -> bool {
        self.state
            .is_some_and(|state| state.identity == pending.identity && state.definition == definition(self.snapshot))
    }

    fn single(&self, listings: &[Listing], tables: &[&Location]) -> Result<Queue> {
        let chosen =
            listings.iter().flat_map(|(source, listed)| listed.iter().map(move |listed| (*source, listed.clone())));
        let mut pending = self.pending(self.options.as_of.unwrap_or(self.ctx.now), chosen.collect());
        for other in tables.iter().filter(|other| ***other != self.snapshot.table) {
            pending.identity = digest(&(pending.identity, latest_version(&self.ctx.stores.place(other)?)?));
        }
        if pending.problem.is_none() && self.is_applied(&pending) {
            return Ok(Queue::default());
        }
        if let Some(last) = self.state.and_then(|state| state.as_of).filter(|last| pending.as_of < *last) {
            let (label, as_of, last) = (&pending.label, time::text(pending.as_of), time::text(last));
            return Err(Error::refused(format!(
                "the time of {label}, {as_of}, is out of order: the table is already at {last}"
            ))
            .hint("nothing was written; pass a later `--as-of`, or undo the later extracts with `lakesnap rollback`"));
        }
        Ok(Queue { extracts: vec![pending], waiting: None })
    }

    /// With several series, each date of any of them is an extract, once all of them have reached it.
    fn series(&self, listings: &[Listing]) -> Result<Queue> {
        let dated = || listings.iter().filter(|(source, _)| source.is_series()).map(|(_, listed)| listed);
        let first = dated().filter_map(|listed| listed.first()?.as_of).max().unwrap_or(Micros::MAX);
        let reached =
            dated().map(|listed| listed.last().and_then(|listed| listed.as_of)).min().flatten().unwrap_or(Micros::MIN);
        let dates = dated().flatten().filter_map(|listed| listed.as_of).filter(|date| *date >= first).sorted().dedup();
        let (dates, ahead): (Vec<_>, Vec<_>) = dates
            .filter(|date| self.options.as_of.is_none_or(|until| *date <= until))
            .partition(|date| *date <= reached);
        let mut queue = Queue::default();
        queue.waiting = ahead
            .first()
            .map(|date| format!("the extracts of {} wait for every series to reach that date", time::text(*date)));

        let at = |date: Micros| {
            let latest = |listed: &[Listed]| {
                listed[..listed.partition_point(|listed| listed.as_of <= Some(date))].last().cloned()
            };
            listings.iter().filter_map(|(source, listed)| Some((*source, latest(listed)?))).collect_vec()
        };
        let state = self.state.filter(|_| !self.options.rebuild);
        let (last, imported) = (state.and_then(|state| state.as_of), state.and_then(|state| state.imported_to));
        let mut older = Vec::new();
        for date in dates.into_iter().filter(|date| Some(*date) >= self.options.from && Some(*date) > imported) {
            let chosen = at(date);
            let is_waiting = date == reached
                && chosen.iter().any(|(_, listed)| matches!(listed.completeness, Completeness::Waiting(_)));
            let pending = self.pending(date, chosen);
            if Some(date) < last {
                older.push(pending);
            } else if is_waiting {
                queue.waiting = pending.problem.map(|problem| problem.message);
            } else if Some(date) > last || !self.is_applied(&pending) {
                queue.extracts.push(pending);
            }
        }
        // The last applied extract is read again only when there is no newer one to take its place.
        if queue.extracts.len() > 1
            && Some(queue.extracts[0].as_of) == last
            && self.snapshot.rules.extract == ExtractKind::Full
        {
            older.push(queue.extracts.remove(0));
        }
        match self.state {
            Some(state) if self.options.rebuild => self.check_nothing_is_lost(state, &queue, listings)?,
            Some(state) if !older.is_empty() => self.warn_of_latecomers(state, &older)?,
            _ => {}
        }
        Ok(queue)
    }

    fn warn_of_latecomers(&self, state: &State, older: &[Pending]) -> Result<()> {
        let applied: HashMap<_, _> =
            state.applied(self.table)?.into_iter().map(|applied| (applied.as_of, applied.outline)).collect();
        let missed = older.iter().filter_map(|pending| match applied.get(&pending.as_of) {
            None if Some(pending.as_of) >= state.skipped_before => Some(format!("{} arrived late", pending.label)),
            Some(outline) if *outline != pending.outline => Some(format!("{} was rewritten", pending.label)),
            _ => None,
        });
        let missed = missed.collect_vec();
        if !missed.is_empty() {
            let (name, count, first) =
                (&self.snapshot.name, counted(missed.len(), "older extract"), missed.iter().take(3).join("; "));
            self.ctx.warn(format!(
                "snapshot `{name}` has not taken in {count} ({first}); `lakesnap backfill --rebuild --select {name}` does"
            ));
        }
        Ok(())
    }

    /// An extract that the config skips is left out on purpose, provided that it is still there.
    fn check_nothing_is_lost(&self, state: &State, queue: &Queue, listings: &[Listing]) -> Result<()> {
        let mut kept = queue.extracts.iter().map(|pending| pending.as_of).collect::<std::collections::HashSet<_>>();
        for (source, listed) in listings.iter().filter(|(source, _)| !source.options.skip.is_empty()) {
            let all =
                extract::discover(&unskipped(source), &self.ctx.stores)?.into_iter().filter_map(|found| found.as_of);
            kept.extend(all.filter(|date| !listed.iter().any(|listed| listed.as_of == Some(*date))));
        }
        let gone = state.applied(self.table)?.into_iter().filter(|applied| !kept.contains(&applied.as_of));
        refuse_loss(state, gone.map(|applied| format!("{}  {}", time::text(applied.as_of), applied.extract)).collect())
    }

    fn log(&self, listings: Vec<Listing>) -> Result<Queue> {
        let Ok((source, listed)) = listings.into_iter().exactly_one() else {
            return Err(Error::config("`extract: changes` needs exactly one source, whose files are the log"));
        };
        let mut queue = Queue::default();
        let in_range = |date| Some(date) >= self.options.from && self.options.as_of.is_none_or(|until| date <= until);
        let mut listed = listed.into_iter().filter(|listed| listed.as_of.is_none_or(in_range)).collect_vec();
        if let Some(Listed { completeness: Completeness::Waiting(why), as_of: Some(_), .. }) = listed.last() {
            queue.waiting = Some(why.message.clone());
            listed.pop();
        }
        let Some(whole) = Listed::join(listed)? else { return Ok(queue) };
        let as_of = whole.as_of.or(self.options.as_of).unwrap_or(self.ctx.now);

        let applied = log_files::AppliedFiles::read(self.state, self.table)?;
        let (fresh, file_records) = match self.state.filter(|_| self.options.rebuild) {
            Some(state) => {
                let present = extract::discover(&unskipped(source), &self.ctx.stores)?.into_iter();
                let present = present
                    .filter(|listed| listed.as_of.is_none_or(in_range))
                    .flat_map(|listed| listed.files)
                    .collect_vec();
                let gone = applied.count_missing_from(&present)?;
                refuse_loss(
                    state,
                    (gone > 0).then(|| format!("{} of the log", counted(gone, "file"))).into_iter().collect(),
                )?;
                log_files::AppliedFiles::default().unapplied(&whole)?
            }
            None => applied.unapplied(&whole)?,
        };
        if !fresh.files.is_empty() || self.state.is_none() {
            let as_of = self
                .state
                .and_then(|state| state.as_of)
                .filter(|_| !self.options.rebuild)
                .map_or(as_of, |last| last.max(as_of));
            queue.extracts.push(Pending { file_records, ..self.pending(as_of, vec![(source, fresh)]) });
        }
        Ok(queue)
    }
}

fn unskipped(source: &Source) -> Source {
    let mut source = source.clone();
    source.options.skip.clear();
    source
}

fn refuse_loss(state: &State, mut gone: Vec<String>) -> Result<()> {
    gone.extend(state.imported_to.map(|time| format!("the imported history up to {}", time::text(time))));
    if gone.is_empty() {
        return Ok(());
    }
    let more = (gone.len() > 5).then(|| format!("and {} more", gone.len() - 5));
    Err(Error::refused("a rebuild would lose history that came from extracts which are gone or out of its range")
        .details(gone.into_iter().take(5).chain(more))
        .hint("nothing was written; put the extracts back, or backfill into a new table by giving the snapshot another `alias`"))
}
