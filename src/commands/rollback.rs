//! `rollback`: undo later extracts, by committing an earlier commit's contents again or by rewinding the table.

use std::collections::HashSet;

use serde::Serialize;

use super::commit::commit;
use super::{conflict_retry, rewind};
use crate::context::Context;
use crate::model::{Error, ErrorKind, ExtractKind, Micros, Result, counted, time};
use crate::parallel::for_each_request;
use crate::storage::StorePath;
use crate::table::{Applied, ErasureKind, FileEntry, Operation, Table, Transaction};

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Version(u64),
    /// Keeps the extracts up to this moment, or a change log's events.
    Time(Micros),
}

#[derive(Debug, Serialize)]
pub struct RolledBack {
    /// The commit whose contents the table has again, unless they had to be worked out.
    pub to_version: Option<u64>,
    /// The commit that was made. There is none in a dry run, or when the table already has those contents.
    pub version: Option<u64>,
    pub undone: Vec<Applied>,
    /// In a change log, the time from which events were undone.
    #[serde(skip)]
    pub events_from: Option<Micros>,
    pub hint: Option<String>,
}

pub fn run(place: &StorePath, target: Target, dry_run: bool, ctx: &Context) -> Result<RolledBack> {
    conflict_retry::on_conflict(place, |latest| {
        // Damage to the log or the ledger is one reason to roll back, so only a time needs the ledger.
        let (table, damage) = Table::open_unchecked(place, latest.ok_or_else(|| Table::missing(place))?)?;
        let applied = table.contents.state.applied(place);
        if let Target::Time(time) = target {
            table.contents.state.check_horizon(time)?;
        }
        let temporary = dry_run.then(|| ctx.temporary_folder()).transpose()?;
        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        if let Some((_, folder)) = &temporary {
            transaction = transaction.writing_to(folder);
        }
        let mut done =
            RolledBack { to_version: None, version: None, undone: Vec::new(), events_from: None, hint: None };
        match target {
            Target::Version(version) => restore(&mut transaction, open_earlier(&table, version)?, &mut done),
            Target::Time(time) if table.contents.state.rules.extract == ExtractKind::Changes => {
                damage.map_or(Ok(()), Err)?;
                to_event(&mut transaction, &applied.clone()?, time, &mut done, ctx)?;
            }
            Target::Time(time) => {
                let ledger = applied.clone()?;
                let kept = kept_extracts(&ledger, time)?;
                match commit_with(&table, &ledger, kept)? {
                    Some(earlier) => restore(&mut transaction, earlier, &mut done),
                    None => damage.map_or_else(|| rewind::to_extract(&mut transaction, &ledger, kept, ctx), Err)?,
                }
            }
        }

        let kept = transaction.contents.state.applied(place)?;
        let kept: HashSet<_> = kept.iter().map(|applied| (applied.version, applied.as_of)).collect();
        done.undone = applied.unwrap_or_default();
        done.undone.retain(|applied| !kept.contains(&(applied.version, applied.as_of)));
        let again = done
            .events_from
            .map(|_| "the files with later events")
            .or(done.undone.first().map(|first| first.extract.as_str()));
        done.hint = again.map(|again| {
            format!("the next run applies {again} again; to pass over a bad extract, replace it or list its date or file under `skip`")
        });
        if !dry_run && !transaction.contents.is_same_as(&table.contents) {
            done.version = Some(commit(&mut transaction, Operation::Rollback, ctx)?.version);
        }
        Ok(done)
    })
}

fn restore(transaction: &mut Transaction, earlier: Table, done: &mut RolledBack) {
    done.to_version = Some(earlier.version);
    let now = std::mem::replace(&mut transaction.contents, earlier.contents);
    let contents = &mut transaction.contents;
    let live: HashSet<_> = now.files.iter().map(|file| &file.add.path).collect();
    let revived_bytes = contents.files.iter().filter(|file| !live.contains(&file.add.path)).map(FileEntry::size).sum();
    contents.state.dead_bytes = now.state.dead_bytes.saturating_sub(revived_bytes);
    contents.state.vacuumed_before = now.state.vacuumed_before;
    contents.state.keep_erasures_of(&now.state);
    contents.keep_upkeep_properties_of(&now);
}

fn to_event(
    transaction: &mut Transaction,
    ledger: &[Applied],
    time: Micros,
    done: &mut RolledBack,
    ctx: &Context,
) -> Result<()> {
    let start = rewind::start_of_log(ledger);
    if time.saturating_add(1) < start {
        return Err(Error::refused(format!("the table's change log begins after {}", time::text(start - 1)))
            .hint("nothing was written; choose that time or a later one, or name a commit with `--to-version`"));
    }
    if ledger.iter().any(|applied| applied.is_log && applied.latest_event() > time) {
        done.events_from = Some(rewind::to_event(transaction, time + 1, ctx)?);
    }
    Ok(())
}

/// How many of the ledger's entries are of `time` or before.
fn kept_extracts(ledger: &[Applied], time: Micros) -> Result<usize> {
    match (ledger.partition_point(|applied| applied.as_of <= time), ledger.first()) {
        (0, Some(first)) => {
            Err(Error::refused(format!("the ledger's first extract is of {}", time::text(first.as_of)))
                .hint("name a commit with `--to-version`, or start a new table by giving the snapshot another `alias`"))
        }
        (kept, _) => Ok(kept),
    }
}

/// The commit that had just the first `kept` entries of the ledger, if it still has its files. Returning to it writes none.
fn commit_with(table: &Table, ledger: &[Applied], kept: usize) -> Result<Option<Table>> {
    let Some(first_undone) = ledger.get(kept) else { return Ok(Some(table.clone())) };
    let Some(version) = first_undone.version.checked_sub(1) else { return Ok(None) };
    let found = open_earlier(table, version).and_then(|earlier| {
        let is_it = earlier.contents.state.applied(&table.place)? == ledger[..kept];
        Ok(is_it.then_some(earlier))
    });
    match found {
        Err(error) if error.kind == ErrorKind::Refused => Ok(None),
        found => found,
    }
}

fn open_earlier(table: &Table, version: u64) -> Result<Table> {
    const BY_TIME: &str =
        "nothing was written; `--to` with the time of an extract (`lakesnap log` lists them) needs no old files";
    if version > table.version {
        return Err(Error::refused(format!("the table has no commit {version}; its latest is {}", table.version)));
    }
    if let Some(erased_in) = table.contents.state.erased_in.filter(|erased_in| version < *erased_in) {
        let erasures = table.contents.state.erasures(&table.place).unwrap_or_default();
        let what = match erasures.iter().find(|erasure| erasure.version == erased_in).map(|erasure| erasure.kind) {
            None | Some(ErasureKind::Keys) => "keys",
            Some(ErasureKind::Columns | ErasureKind::Masks) => "values",
            Some(ErasureKind::Expiry) => "the versions past `keep_history`",
        };
        return Err(Error::refused(format!(
            "{what} were erased in commit {erased_in}, and a rollback to {version} would bring them back"
        ))
        .hint(format_args!("roll back to commit {erased_in} or later, or by time with `--to`, which keeps them out")));
    }
    let gone_because = |cause: &str| Error::refused(format!("commit {version} is gone: {cause}")).hint(BY_TIME);
    // A vacuum may still be deleting what it has announced.
    let is_given_up = table.contents.state.vacuumed_before.is_some_and(|first| version < first);
    let earlier = match Table::open_at(&table.place, version) {
        Err(error) if error.kind == ErrorKind::Refused && is_given_up => {
            return Err(gone_because("the log no longer has it"));
        }
        earlier => earlier?,
    };
    let files = earlier.contents.files.iter().flat_map(FileEntry::paths).chain(earlier.contents.state.journal_files());
    let files: Vec<_> = files.collect();
    let is_gone = |path: String| Ok(table.place.join(&path).head()?.is_none().then_some(path));
    let gone = for_each_request(files.into_iter(), !table.place.is_local(), is_gone)?;
    let mut gone: Vec<_> = gone.into_iter().flatten().collect();
    if gone.is_empty() && !is_given_up {
        return Ok(earlier);
    }
    let cause = if gone.is_empty() {
        "`vacuum` has given up its files".to_owned()
    } else {
        format!("it needs {} that a clean-up, `vacuum` or another program deleted", counted(gone.len(), "file"))
    };
    gone.truncate(5);
    Err(gone_because(&cause).details(gone))
}
