//! Which extracts a snapshot has yet to apply. Only listings and the table's state are read.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::applied_files::{AppliedFiles, FileTimes, Unapplied};
use super::definition::{definition, digest, leaves};
use super::{Options, applied_files};
use crate::context::Context;
use crate::extract::{self, Completeness, Listed};
use crate::history::relations::Pick;
use crate::model::{Error, ExtractKind, Location, Micros, Result, Snapshot, Source, counted, time};
use crate::scd::CLOCK_TOLERANCE;
use crate::storage::{Object, StorePath};
use crate::table::{InputVersion, State, latest_version};

pub struct Pending {
    pub as_of: Micros,
    pub label: String,
    pub etag_hash: String,
    pub listing_hash: String,
    pub files: usize,
    /// When the newest file was written.
    pub written: Micros,
    /// The same, counting the undated sources of a series too.
    pub last_written: Micros,
    /// No later extract has come.
    pub is_newest: bool,
    /// What it is made of, for the ledger. A change log's files have their own journal.
    pub inputs: Vec<InputVersion>,
    /// For a change log, the time of the events that have none, by the name of their file. Empty if that is now.
    pub dates: HashMap<String, Micros>,
    /// What each source reads.
    pub pick: Pick,
    /// For a change log, what to add to the record of applied files.
    pub file_records: Vec<u8>,
    /// For the record of when they were applied.
    pub file_times: Vec<FileTimes>,
    /// The files have been applied before, and only their events from this time on were undone.
    pub events_from: Option<Micros>,
    pub loads: Loads,
    /// Why it will be refused when its turn comes.
    pub problem: Option<Error>,
}

/// The files of a full load among those of a change log.
#[derive(Default)]
pub struct Loads {
    pub names: HashSet<String>,
    /// They are all that the log has.
    pub are_all: bool,
    /// They have overwritten the files of an earlier load.
    pub replace_others: bool,
}

impl Pending {
    pub fn is_dated(&self) -> bool {
        self.pick.extracts.iter().any(|(_, listed)| listed.as_of.is_some())
    }

    /// The sources' extracts that have a date.
    pub fn dated(&self) -> impl Iterator<Item = &Listed> {
        self.pick.extracts.iter().map(|(_, listed)| listed).filter(|listed| listed.as_of.is_some())
    }

    pub fn names_hash(&self) -> String {
        digest(&self.dated().map(Listed::names_hash).collect_vec())
    }

    /// `None` if it cannot be read, or is not of a series. A change log knows its files one by one.
    pub fn content_hash(&self) -> Option<String> {
        let is_needed = self.is_dated() && self.file_times.is_empty();
        let hashes: Vec<_> = is_needed.then(|| self.dated().map(Listed::content_hash).try_collect())?.ok()?;
        Some(digest(&hashes))
    }

    /// The `listing_hash` that it would have with only some of its files.
    pub fn listing_hash_of(&self, keep: impl Fn(&Object) -> bool) -> String {
        digest(&self.dated().map(|listed| listed.retain_files(&keep).listing_hash()).collect_vec())
    }
}

pub fn not_replayable() -> Error {
    Error::config("only a series or a change log can be replayed")
        .hint("put `{as_of}` in the location where the extracts' dates are")
}

#[derive(Default)]
pub struct Queue {
    pub extracts: Vec<Pending>,
    pub waiting: Option<String>,
    /// Some files of a change log were left out, as out of range or not ready.
    pub is_cut: bool,
    /// The records of a change log's files that were only touched or moved, where no file is new.
    pub file_records: Vec<u8>,
    /// The extracts of a series that are older than the table's last, for [`super::late_extracts`].
    pub older: Vec<Pending>,
}

/// Another snapshot's table, as an input.
pub fn table_version(table: &Location, ctx: &Context) -> Result<InputVersion> {
    let version = latest_version(&ctx.stores.place(table)?)?;
    Ok(InputVersion { label: table.to_string(), etag_hash: digest(&(table.to_string(), version)) })
}

/// Each source's extracts. They must be listed after the table's log, or they could be older than what it holds.
pub fn list<'a>(snapshot: &'a Snapshot, ctx: &Context) -> Result<Vec<Listing<'a>>> {
    let (sources, _) = leaves(&snapshot.input);
    let mut listings = Vec::new();
    for source in &sources {
        let (listed, near_misses) = extract::discover_with_near_misses(source, &ctx.stores)?;
        if let Some(first) = near_misses.first() {
            let name = &snapshot.name;
            let location = &source.location;
            let count = counted(near_misses.len(), "dated name");
            ctx.warn(format!(
                "snapshot `{name}` passes over {count} that nearly fit {location}, such as `{first}`; rename them, or list \
                 them under `skip`"
            ));
        }
        listings.push((*source, listed));
    }
    Ok(listings)
}

pub fn find(
    snapshot: &Snapshot,
    listings: Vec<Listing>,
    options: &Options,
    ctx: &Context,
    table: &StorePath,
    state: Option<&State>,
) -> Result<Queue> {
    let (sources, tables) = leaves(&snapshot.input);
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
        _ if options.is_replay() || options.from.is_some() => return Err(not_replayable()),
        _ => finder.single(&listings, &tables)?,
    };
    queue.waiting = vacant.or(queue.waiting);
    for table in tables.iter().filter(|_| !queue.extracts.is_empty()).collect_vec() {
        let input = table_version(table, ctx)?;
        queue.extracts.iter_mut().for_each(|pending| pending.inputs.push(input.clone()));
    }
    for pending in queue.extracts.iter_mut().filter(|pending| pending.as_of > ctx.now.saturating_add(CLOCK_TOLERANCE)) {
        let label = &pending.label;
        let as_of = time::text(pending.as_of);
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
    table: &'a StorePath,
    state: Option<&'a State>,
}

pub type Listing<'a> = (&'a Source, Vec<Listed>);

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
            etag_hash: digest(&telling().map(Listed::etag_hash).collect_vec()),
            listing_hash: digest(&telling().map(Listed::listing_hash).collect_vec()),
            files: telling().map(|listed| listed.files.len()).sum(),
            written: telling().filter_map(Listed::modified).max().unwrap_or(self.ctx.now),
            last_written: chosen.iter().filter_map(|(_, listed)| listed.modified()).max().unwrap_or(self.ctx.now),
            is_newest: true,
            inputs: chosen
                .iter()
                .map(|(_, listed)| InputVersion { label: listed.label.clone(), etag_hash: listed.etag_hash() })
                .collect(),
            dates: HashMap::new(),
            pick: Pick {
                as_of: Some(as_of),
                extracts: chosen.iter().map(|(source, listed)| ((*source).clone(), listed.clone())).collect(),
            },
            file_records: Vec::new(),
            file_times: Vec::new(),
            events_from: None,
            loads: Loads::default(),
            problem,
        }
    }

    /// The time after which a source's files are too new for its `settle`, and that option in words.
    fn settling(&self, source: &Source) -> Option<(Micros, String)> {
        let settle = source.options.settle?;
        let cutoff = self.ctx.now.saturating_sub(settle.as_micros().try_into().unwrap_or(Micros::MAX));
        Some((cutoff, format!("was written less than {} ago (`settle`)", humantime::format_duration(settle))))
    }

    /// Why an extract has to wait for `settle`, if it does.
    fn unsettled(&self, pending: &Pending) -> Option<String> {
        pending.pick.extracts.iter().find_map(|(source, listed)| {
            let (cutoff, words) = self.settling(source)?;
            (listed.modified()? > cutoff).then(|| format!("{} {words}", listed.label))
        })
    }

    fn is_applied(&self, pending: &Pending) -> bool {
        self.state
            .is_some_and(|state| state.etag_hash == pending.etag_hash && state.definition == definition(self.snapshot))
    }

    fn single(&self, listings: &[Listing], tables: &[&Location]) -> Result<Queue> {
        let chosen =
            listings.iter().flat_map(|(source, listed)| listed.iter().map(move |listed| (*source, listed.clone())));
        let mut pending = self.pending(self.options.as_of.unwrap_or(self.ctx.now), chosen.collect());
        for other in tables.iter().filter(|other| ***other != self.snapshot.table) {
            pending.etag_hash = digest(&(pending.etag_hash, latest_version(&self.ctx.stores.place(other)?)?));
        }
        if pending.problem.is_none() && self.is_applied(&pending) {
            return Ok(Queue::default());
        }
        if let Some(last) = self.state.and_then(|state| state.as_of).filter(|last| pending.as_of < *last) {
            let label = &pending.label;
            let as_of = time::text(pending.as_of);
            let last = time::text(last);
            return Err(Error::refused(format!(
                "the time of {label}, {as_of}, is out of order: the table is already at {last}"
            ))
            .hint("nothing was written; pass a later `--as-of`, or undo the later extracts with `lakesnap rollback`"));
        }
        Ok(match self.unsettled(&pending) {
            None => Queue { extracts: vec![pending], ..Queue::default() },
            waiting => Queue { waiting, ..Queue::default() },
        })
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
        let mut queue = Queue { waiting, ..Queue::default() };
        let state = self.state.filter(|_| !self.options.rebuild);
        let last = state.and_then(|state| state.as_of);
        let imported = state.and_then(|state| state.imported_to);
        let mut older = Vec::new();
        // A replay goes on from the extracts that stay, or else from its own time.
        let replayed_after = self.options.replay_from.and_then(|from| last.or(from.checked_sub(1)));
        for date in dates
            .into_iter()
            .filter(|date| Some(*date) >= self.options.from && Some(*date) > imported.max(replayed_after))
        {
            let chosen = at(listings, date);
            let is_waiting = date == reached
                && chosen.iter().any(|(_, listed)| matches!(listed.completeness, Completeness::Waiting(_)));
            let pending = Pending { is_newest: date >= reached, ..self.pending(date, chosen) };
            if Some(date) < last {
                older.push(pending);
            } else if is_waiting {
                queue.waiting = pending.problem.map(|problem| problem.message);
            } else if Some(date) > last || !self.is_applied(&pending) {
                if let Some(cause) = self.unsettled(&pending) {
                    queue.waiting = Some(cause);
                    break;
                }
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
        queue.older = older;
        Ok(queue)
    }

    fn is_in_range(&self, date: Micros) -> bool {
        Some(date) >= self.options.from && self.options.as_of.is_none_or(|until| date <= until)
    }

    fn log(&self, listings: Vec<Listing>) -> Result<Queue> {
        let Ok((source, listed)) = listings.into_iter().exactly_one() else {
            return Err(Error::config("`extract: changes` needs exactly one source, whose files are the log"));
        };
        let mut queue = Queue::default();
        let undone_from = self.state.and_then(|state| state.events_from).filter(|_| !self.options.rebuild);
        if let Some((state, from)) = self.state.zip(undone_from) {
            // Whatever the run's own range, no undone event may be left out.
            let logs =
                listed.iter().cloned().map(Listed::into_log).filter(|log| log.require_complete().is_ok()).collect_vec();
            if let Some(whole) = Listed::join(logs.clone())? {
                let files = applied_files::to_read_again(&whole, from, state, self.table)?;
                let last = state.as_of.unwrap_or(self.ctx.now);
                let as_of = whole.as_of.or(self.options.as_of).unwrap_or(self.ctx.now).max(last);
                queue.extracts.push(Pending { events_from: Some(from), ..self.log_files(source, as_of, &logs, files) });
            }
        }
        let all_files: usize = listed.iter().map(|listed| listed.files.len()).sum();
        let in_range = listed.into_iter().filter(|listed| listed.as_of.is_none_or(|date| self.is_in_range(date)));
        let mut listed = in_range.map(Listed::into_log).collect_vec();
        if let Some(Listed { completeness: Completeness::Waiting(why), as_of: Some(_), .. }) = listed.last() {
            queue.waiting = Some(why.message.clone());
            listed.pop();
        }
        let Some(mut whole) = Listed::join(listed.clone())? else { return Ok(Queue { is_cut: true, ..queue }) };
        let as_of = whole.as_of.or(self.options.as_of).unwrap_or(self.ctx.now);
        // The files after one that has to wait also do, which keeps the log in order.
        if let Some((cutoff, words)) = self.settling(source)
            && let Some(first) = whole.files.iter().position(|file| file.version.modified > cutoff)
        {
            queue.waiting = Some(format!("{} {words}", whole.files[first].place));
            whole.files.truncate(first);
        }
        queue.is_cut = whole.files.len() < all_files;

        let mut applied_at = HashMap::new();
        if let Some(state) = self.state.filter(|_| self.options.rebuild) {
            let times = applied_files::sort_as_applied(&mut whole, state, self.table)?;
            let names = whole.files.iter().map(|file| whole.name_of(file).to_owned());
            applied_at.extend(names.zip(times).filter_map(|(name, time)| Some((name, time?))));
        }
        let state = self.state.filter(|_| !self.options.rebuild);
        let reads_again = undone_from.is_some() || self.options.replay_from.is_some();
        let mut fresh = AppliedFiles::read(state, self.table)?.unapplied(&whole, reads_again)?;
        if fresh.assumed_applied > 0 {
            let name = &self.snapshot.name;
            let files = counted(fresh.assumed_applied, "file");
            self.ctx.warn(format!(
                "snapshot `{name}` takes {files} as applied, going by their age, since `repair` gave up the list"
            ));
        }
        let is_redefined = self.state.is_none_or(|state| state.definition != definition(self.snapshot));
        let is_redefined = is_redefined && !reads_again;
        if fresh.times.is_empty() && (!is_redefined || state.is_none() && queue.waiting.is_some()) {
            return Ok(Queue { file_records: fresh.records, ..queue });
        }
        let last = queue.extracts.last().map(|again| again.as_of).or(state.and_then(|state| state.as_of));
        fresh.times.iter_mut().for_each(|file| file.applied_at = applied_at.get(&file.name).copied());
        queue.extracts.push(self.log_files(source, last.map_or(as_of, |last| last.max(as_of)), &listed, fresh));
        Ok(queue)
    }

    /// Some `files` of a log that is `listed` in these parts, as one extract.
    fn log_files(&self, source: &Source, as_of: Micros, listed: &[Listed], files: Unapplied) -> Pending {
        let Unapplied { files: log, records, mut times, is_reload, .. } = files;
        // An event without a time happens at its file's date or else, in a replay too, when the file was first applied.
        let is_replay = times.iter().any(|file| file.applied_at.is_some());
        let first_applied = times.iter_mut().map(|file| (file.name.clone(), *file.applied_at.get_or_insert(as_of)));
        let mut dates: HashMap<_, _> = first_applied.filter(|_| is_replay).collect();
        let dated = listed.iter().flat_map(|listed| listed.files.iter().zip(listed.as_of.into_iter().cycle()));
        dates.extend(dated.map(|(file, date)| (log.name_of(file).to_owned(), date)));
        let names: HashSet<_> = log.load_files().map(|file| log.name_of(file).to_owned()).collect();
        let are_all = listed.iter().flat_map(Listed::load_files).count() == names.len();
        let loads = Loads { names, are_all, replace_others: is_reload };
        let pending = self.pending(as_of, vec![(source, log)]);
        Pending { loads, file_records: records, file_times: times, dates, inputs: Vec::new(), ..pending }
    }
}
