//! `erase`: remove every version of some keys, and delete the files that held them.

mod scrub;

use itertools::Itertools;
use serde::Serialize;

use self::scrub::Scrubber;
use super::commit::commit;
use super::conflict_retry;
use crate::context::Context;
use crate::engine::{self, CompiledRules, KeyFilter};
use crate::history::keys::SelectedKeys;
use crate::model::{ErrorKind, Result};
use crate::parallel::{REQUESTS_AT_ONCE, in_parallel};
use crate::storage::StorePath;
use crate::table::{
    self, CHANGE_FOLDER, DataFile, FileEntry, LOG_FOLDER, Operation, Table, Transaction, scrubbed_copies,
};

#[derive(Debug, Serialize)]
pub struct Erased {
    pub versions: u64,
    /// The data files that held them, in the table or left from its earlier versions.
    pub files: Vec<String>,
    /// The commit that was made. There is none in a dry run.
    pub version: Option<u64>,
    /// Copies that lakesnap cannot remove.
    pub remaining: Vec<String>,
}

/// `keys` are written as on the command line.
pub fn run(place: &StorePath, keys: &[String], dry_run: bool, ctx: &Context) -> Result<Erased> {
    conflict_retry::on_table(place, |table| {
        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        let contents = &table.contents;
        let scratch = ctx.scratch();
        let compiled = CompiledRules::for_stored(&contents.layout()?, &contents.state.rules)?;
        let filter = KeyFilter::new(&compiled, SelectedKeys::parse(keys, contents)?.values())?;
        // How many versions of the keys a file holds, if it has any of their rows, even masked ones.
        let search = |file: DataFile| -> Result<Option<(DataFile, u64)>> {
            let mut found = Vec::new();
            for span in &file.spans {
                found.extend(filter.rows(&file, span)?.into_iter().map(|row| span.first_row + u64::from(row)));
            }
            let versions = found.iter().filter(|row| !file.removed_rows.contains(**row)).count() as u64;
            Ok((!found.is_empty()).then_some((file, versions)))
        };
        let open = |entry: &FileEntry| compiled.open(entry, &scratch).inspect(|file| filter.prefetch(file));
        let mut found = Vec::new();
        for entries in contents.files.chunks(REQUESTS_AT_ONCE) {
            found.extend(in_parallel(table::open_each(entries, open)?, search)?);
        }
        let (holders, counts): (Vec<_>, Vec<_>) = found.into_iter().flatten().unzip();
        let mut dead = Vec::new();
        for entries in dead_files(&table)?.chunks(REQUESTS_AT_ONCE) {
            let opened = table::open_each(entries, |entry| Ok((entry, open(entry))))?;
            dead.extend(in_parallel(opened, |(entry, file)| {
                // A file that a crashed run left unfinished, or one from before the key was renamed, may hold anything.
                let searched = file.and_then(|file| match compiled.finds_key_in(&file) {
                    true => Ok(search(file)?.map(|(file, _)| (entry.clone(), Some(file)))),
                    false => Ok(Some((entry.clone(), None))),
                });
                match searched {
                    Err(error) if error.kind == ErrorKind::Refused => Ok(Some((entry.clone(), None))),
                    searched => searched,
                }
            })?);
        }
        // Readers of the change data feed need its files, so those stay.
        let is_of_feed =
            |(entry, file): &(FileEntry, Option<DataFile>)| entry.add.path.starts_with(CHANGE_FOLDER) && file.is_some();
        let (feed, dead): (Vec<_>, Vec<_>) = dead.into_iter().flatten().partition(is_of_feed);
        let doomed =
            holders.iter().map(|file| &file.entry).chain(dead.iter().map(|(entry, _)| entry)).cloned().collect_vec();
        let files = doomed.iter().map(|file| file.add.path.clone()).collect_vec();
        let mut erased =
            Erased { versions: counts.iter().sum(), files, version: None, remaining: remaining_copies(place) };
        if dry_run {
            return Ok(erased);
        }

        let rows = contents
            .files
            .iter()
            .filter_map(FileEntry::statistics)
            .map(|statistics| statistics.num_records as usize)
            .sum();
        let spans = holders.iter().flat_map(|file| file.spans.iter().map(move |span| (file, span))).collect_vec();
        spans.iter().for_each(|(file, span)| file.prefetch(span, &compiled.layout.all_columns(), false));
        let written = engine::write_versions(
            &compiled,
            transaction.output()?,
            ctx.tuning.file_rows(rows),
            &ctx.budget,
            spans,
            |(file, span)| filter.others(file, span),
        )?;
        let scrubber = Scrubber { filter: &filter, id: &contents.state.rules.meta.scd_id };
        let readable = holders.iter().cloned().chain(dead.into_iter().filter_map(|(_, file)| file)).collect_vec();
        scrubber.write_copies(&table, &readable, &transaction, ctx)?;
        let next = &mut transaction.contents;
        next.files.retain(|file| !erased.files.contains(&file.add.path));
        next.files.extend(written);
        let moment = next.state.as_of.map_or(ctx.now, |last| last.max(ctx.now));
        filter.notes(moment, ctx.now).for_each(|note| next.state.erased_keys.append(&note.to_bytes()));
        next.state.erased_in = Some(table.version + 1);
        transaction.delete_afterwards(doomed.iter().map(FileEntry::object));
        erased.version = Some(commit(&mut transaction, Operation::Erase, ctx)?.version);
        in_parallel(feed.iter().filter_map(|(_, file)| file.as_ref()), |file| scrubber.scrub_in_place(file))?;
        Ok(erased)
    })
}

/// As in a vacuum, these are listed before the commit, which stops any running job from adding one to the table.
fn dead_files(table: &Table) -> Result<Vec<FileEntry>> {
    let live: std::collections::HashSet<_> = table.contents.files.iter().map(|file| file.add.path.as_str()).collect();
    let listed = table::stored_files(&table.place)?.into_iter();
    let listed = listed.filter(|file| table::is_parquet(file) || scrubbed_copies::stem_of(file).is_some());
    Ok(listed
        .filter(|file| !live.contains(file.place.name()))
        .map(|file| FileEntry::stray(&table.place, &file))
        .collect())
}

fn remaining_copies(place: &StorePath) -> Vec<String> {
    vec![
        "the source's extracts, which lakesnap never changes".to_owned(),
        format!(
            "the statistics in {}, where a value that was a file's least or greatest still stands",
            place.join(LOG_FOLDER)
        ),
        "a hash of each key, which keeps older extracts from bringing it back".to_owned(),
        "the versions' ids, which tell consumers what to delete, until the commits that had them expire".to_owned(),
        "backups, and the old object versions of a versioned bucket".to_owned(),
    ]
}
