//! `rollback`: undo later extracts by committing an earlier commit's contents again.

use std::collections::HashSet;

use serde::Serialize;

use super::conflict_retry;
use crate::context::Context;
use crate::model::{Error, Micros, Result, counted, time};
use crate::parallel::in_parallel;
use crate::storage::StorePath;
use crate::table::{Applied, FileEntry, Operation, Table, Transaction};

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Version(u64),
    /// Keeps the extracts up to this moment.
    Time(Micros),
}

#[derive(Debug, Serialize)]
pub struct RolledBack {
    pub to_version: u64,
    /// The commit that was made. There is none in a dry run, or when the table already has those contents.
    pub version: Option<u64>,
    pub undone: Vec<Applied>,
    pub hint: Option<String>,
}

pub fn run(place: &StorePath, target: Target, dry_run: bool, ctx: &Context) -> Result<RolledBack> {
    conflict_retry::on_conflict(place, |latest| {
        // Damage to the log or the ledger is one reason to roll back, so only a time needs the ledger.
        let (table, _) = Table::open_unchecked(place, latest.ok_or_else(|| Table::missing(place))?)?;
        let applied = table.contents.state.applied(place);
        let to_version = match target {
            Target::Version(version) => version,
            Target::Time(time) => version_at(&table, &applied.clone()?, time)?,
        };
        let earlier = open_earlier(&table, to_version)?;
        let kept = earlier.contents.state.applied(place)?;
        let kept: HashSet<_> = kept.iter().map(|applied| (applied.version, applied.as_of)).collect();
        let undone: Vec<_> =
            applied.unwrap_or_default().into_iter().filter(|a| !kept.contains(&(a.version, a.as_of))).collect();
        let hint = undone.first().map(|first| {
            format!("the next run applies {} again; to pass over a bad extract, replace it or list its date or file under `skip`", first.extract)
        });

        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        transaction.contents = earlier.contents;
        let live: HashSet<_> = table.contents.files.iter().map(|file| &file.add.path).collect();
        let revived = transaction.contents.files.iter().filter(|file| !live.contains(&file.add.path));
        let revived_bytes = revived.map(FileEntry::size).sum();
        transaction.contents.state.dead_bytes = table.contents.state.dead_bytes.saturating_sub(revived_bytes);
        transaction.contents.state.vacuumed_before = table.contents.state.vacuumed_before;
        let mut version = None;
        if !dry_run && !transaction.contents.is_same_as(&table.contents) {
            version = Some(transaction.commit(Operation::Rollback)?.version);
        }
        Ok(RolledBack { to_version, version, undone, hint })
    })
}

fn version_at(table: &Table, applied: &[Applied], time: Micros) -> Result<u64> {
    let (kept, undone) = applied.split_at(applied.partition_point(|applied| applied.as_of <= time));
    match (kept.last(), undone.first()) {
        (_, None) => Ok(table.version),
        (None, Some(first)) => {
            Err(Error::refused(format!("the ledger's first extract is of {}", time::text(first.as_of)))
                .hint("name a commit with `--to-version`, or start a new table by giving the snapshot another `alias`"))
        }
        (Some(last), Some(next)) if last.version == next.version => Err(Error::refused(format!(
            "{} and {} were applied in one commit, which cannot be undone in part",
            last.extract, next.extract
        ))
        .hint(
            "roll back to before that commit (`lakesnap log` shows them), then run `lakesnap backfill --to` this time",
        )),
        (Some(_), Some(next)) => Ok(next.version - 1),
    }
}

fn open_earlier(table: &Table, version: u64) -> Result<Table> {
    if version > table.version {
        return Err(Error::refused(format!("the table has no commit {version}; its latest is {}", table.version)));
    }
    if let Some(erased_in) = table.contents.state.erased_in.filter(|erased_in| version < *erased_in) {
        return Err(Error::refused(format!(
            "keys were erased in commit {erased_in}, and a rollback to {version} would bring them back"
        ))
        .hint(format_args!("roll back to commit {erased_in} or later")));
    }
    let earlier = Table::open_at(&table.place, version)?;
    let files = earlier.contents.files.iter().flat_map(FileEntry::paths).chain(earlier.contents.state.journal_files());
    let gone =
        in_parallel(files.collect::<Vec<_>>(), |path| Ok(table.place.join(&path).head()?.is_none().then_some(path)))?;
    let mut gone: Vec<_> = gone.into_iter().flatten().collect();
    // A vacuum may still be deleting what it has announced.
    let is_given_up = table.contents.state.vacuumed_before.is_some_and(|first| version < first);
    if gone.is_empty() && !is_given_up {
        return Ok(earlier);
    }
    let cause = if gone.is_empty() {
        "`vacuum` has given up its files".to_owned()
    } else {
        format!("it needs {} that `vacuum` or another program deleted", counted(gone.len(), "file"))
    };
    gone.truncate(5);
    Err(Error::refused(format!("commit {version} is gone: {cause}"))
        .details(gone)
        .hint("nothing was written; roll back to a later commit (`lakesnap log` lists them)"))
}
