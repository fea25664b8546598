//! Which extracts a snapshot has yet to apply. Only listings and the table's state are read.

use itertools::Itertools;

use super::definition::{definition, digest, leaves};
use super::{Options, log_files, replay};
use crate::extract::{self, Completeness, Listed};
use crate::model::{Error, ExtractKind, Location, Micros, Result, Snapshot, Source, counted, time};
use crate::ops::Context;
use crate::ops::relations::Pick;
use crate::scd::CLOCK_TOLERANCE;
use crate::storage::Place;
use crate::table::{Applied, State, latest_version};

pub struct Pending {
    pub as_of: Micros,
    pub label: String,
    pub identity: String,
    pub outline: String,
    pub files: usize,
    /// When the newest file was written.
    pub written: Micros,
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

pub fn find(
    snapshot: &Snapshot,
    options: &Options,
    ctx: &Context,
    table: &Place,
    state: Option<&State>,
) -> Result<Queue> {
    let (sources, tables) = leaves(&snapshot.input);
    let mut listings = Vec::new();
    for source in &sources {
        let (listed, near_misses) = extract::discover_with_near_misses(source, &ctx.stores)?;
        if let Some(first) = near_misses.first() {
            let (name, location, count) = (&snapshot.name, &source.location, counted(near_misses.len(), "dated name"));
            ctx.warn(format!(
                "snapshot `{name}` passes over {count} that nearly fit {location}, such as `{first}`; rename them, or list \
                 them under `skip`"
            ));
        }
        listings.push((*source, listed));
    }
    // Extracts may be deleted once they are applied, but a series that has never had one is most likely misspelt.
    let vacant = listings.iter().find(|(source, listed)| listed.is_empty() && source.options.skip.is_empty());
    let vacant = vacant.map(|(source, _)| format!("there is no extract at {}", source.location));
    if let Some(cause) = vacant.as_ref().filter(|_| state.is_none()) {
        return Err(Error::refused(cause).hint(
            "nothing was written; check the location, and give dates that are not year first a layout, as in `{as_of:%d-%m-%Y}`",
        ));
    }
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
    queue.waiting = vacant.or(queue.waiting);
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

/// Each source's latest extract up to a date.
fn at<'a>(listings: &[Listing<'a>], date: Micros) -> Vec<(&'a Source, Listed)> {
    let latest =
        |listed: &[Listed]| listed[..listed.partition_point(|listed| listed.as_of <= Some(date))].last().cloned();
    listings.iter().filter_map(|(source, listed)| Some((*source, latest(listed)?))).collect()
}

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
            files: telling().map(|listed| listed.files.len()).sum(),
            written: telling().filter_map(Listed::modified).max().unwrap_or(self.ctx.now),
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
        let ahead = ahead.first().map(|date| time::text(*date));
        let waiting = ahead.map(|date| format!("the extracts of {date} wait for every series to reach that date"));
        let mut queue = Queue { extracts: Vec::new(), waiting };
        let state = self.state.filter(|_| !self.options.rebuild);
        let (last, imported) = (state.and_then(|state| state.as_of), state.and_then(|state| state.imported_to));
        let mut older = Vec::new();
        for date in dates.into_iter().filter(|date| Some(*date) >= self.options.from && Some(*date) > imported) {
            let chosen = at(listings, date);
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
            Some(state) if self.options.rebuild => self.check_nothing_is_lost(state, listings)?,
            Some(state) if !older.is_empty() => {
                let warnings = replay::missed(&self.snapshot.name, state, &state.applied(self.table)?, &older);
                warnings.into_iter().for_each(|warning| self.ctx.warn(warning));
            }
            _ => {}
        }
        Ok(queue)
    }

    /// What the config skips is left out on purpose, provided that it is still there.
    fn check_nothing_is_lost(&self, state: &State, listings: &[Listing]) -> Result<()> {
        let unskipped = listings.iter().map(|(source, listed)| Ok((*source, self.unskipped(source, listed)?)));
        let listings = unskipped.collect::<Result<Vec<_>>>()?;
        let is_whole = |applied: &Applied| {
            let chosen = at(&listings, applied.as_of);
            let is_there = chosen.iter().any(|(_, listed)| {
                listed.as_of == Some(applied.as_of) && !matches!(listed.completeness, Completeness::Waiting(_))
            });
            is_there
                && self.is_in_range(applied.as_of)
                && !replay::has_shrunk(applied, &self.pending(applied.as_of, chosen))
        };
        replay::refuse_loss(&state.applied(self.table)?, |applied| !applied.is_log && is_whole(applied), None)
    }

    fn unskipped(&self, source: &Source, listed: &[Listed]) -> Result<Vec<Listed>> {
        if source.options.skip.is_empty() {
            return Ok(listed.to_vec());
        }
        let mut source = source.clone();
        source.options.skip.clear();
        extract::discover(&source, &self.ctx.stores)
    }

    fn is_in_range(&self, date: Micros) -> bool {
        Some(date) >= self.options.from && self.options.as_of.is_none_or(|until| date <= until)
    }

    fn log(&self, listings: Vec<Listing>) -> Result<Queue> {
        let Ok((source, listed)) = listings.into_iter().exactly_one() else {
            return Err(Error::config("`extract: changes` needs exactly one source, whose files are the log"));
        };
        let mut queue = Queue::default();
        let in_range = |date| self.is_in_range(date);
        let mut listed =
            listed.into_iter().filter(|listed| listed.as_of.is_none_or(in_range)).map(Listed::into_log).collect_vec();
        if let Some(Listed { completeness: Completeness::Waiting(why), as_of: Some(_), .. }) = listed.last() {
            queue.waiting = Some(why.message.clone());
            listed.pop();
        }
        let Some(whole) = Listed::join(listed.clone())? else { return Ok(queue) };
        let as_of = whole.as_of.or(self.options.as_of).unwrap_or(self.ctx.now);

        let applied = log_files::AppliedFiles::read(self.state, self.table)?;
        let (fresh, file_records) = match self.state.filter(|_| self.options.rebuild) {
            Some(state) => {
                let present = self.unskipped(source, &listed)?.into_iter();
                let present = present
                    .filter(|listed| listed.as_of.is_none_or(in_range))
                    .flat_map(|listed| listed.files)
                    .collect_vec();
                let gone = applied.count_missing_from(&present)?;
                let gone = (gone > 0).then(|| format!("{} of the log", counted(gone, "file")));
                replay::refuse_loss(&state.applied(self.table)?, |applied| applied.is_log, gone)?;
                log_files::AppliedFiles::default().unapplied(&whole)?
            }
            None => applied.unapplied(&whole)?,
        };
        if !fresh.files.is_empty() || self.state.is_none_or(|state| state.definition != definition(self.snapshot)) {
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
