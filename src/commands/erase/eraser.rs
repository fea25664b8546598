//! The steps that every kind of erasure takes: find the files, write what replaces them, commit, and purge.

use std::collections::HashSet;

use itertools::Itertools;
use uuid::Uuid;

use super::folder::Folder;
use crate::commands::conflict_retry;
use crate::context::Context;
use crate::engine::CompiledRules;
use crate::engine::erasure::{Holder, Redaction, Rewrite, Search};
use crate::history::change_rows;
use crate::history::key_join::Paired;
use crate::model::{ErrorKind, Result};
use crate::parallel::REQUESTS_AT_ONCE;
use crate::storage::{Object, Scratch, StorePath};
use crate::table::{
    self, CHANGE_FOLDER, ChangeRows, ChangeWriter, Contents, Erasure, ErasureFile, FileEntry, Operation, Purge, Table,
    Transaction,
};

/// `changes` reaches this many commits behind an erasure. Each costs it a read of all the versions' ends.
const MOST_COMMITS: u64 = 32;

/// Commits the transaction that `prepare` gives, if any, and then purges. Gives its account, and the commit.
///
/// First it finishes any earlier erasure that was cut short, whose values must not be taken for ones that stay.
pub fn commit_and_purge<T>(
    place: &StorePath,
    dry_run: bool,
    ctx: &Context,
    prepare: impl Fn(&Table, Erasure) -> Result<(T, Option<Transaction>)>,
) -> Result<(T, Option<u64>)> {
    let purge = |table: &Table| Purge::finish_all(place, &table.contents.state, table.version, &ctx.scratch());
    let mut tried = None;
    conflict_retry::on_table(place, |table| {
        if !dry_run {
            purge(&table)?;
        }
        if let Some((id, _)) = &tried
            && let Some(landed) = table.contents.state.erasures(place)?.iter().find(|erasure| erasure.id == *id)
            && let Some((_, account)) = tried.take()
        {
            return Ok((account, Some(landed.version)));
        }
        let id = Uuid::new_v4();
        let erasure = Erasure { id, version: table.version + 1, applied_at: ctx.now, ..Erasure::default() };
        let (account, transaction) = prepare(&table, erasure)?;
        let Some(mut transaction) = transaction else { return Ok((account, None)) };
        let done = transaction.commit(Operation::Erase).and_then(|table| purge(table).map(|()| table.version));
        match done {
            Ok(version) => Ok((account, Some(version))),
            Err(error) => {
                tried = Some((id, account));
                Err(error)
            }
        }
    })
}

pub struct Eraser<'a> {
    redaction: &'a dyn Redaction,
    /// The rules in the table's columns before the erasure.
    compiled: &'a CompiledRules,
    search: Search<'a>,
    ctx: &'a Context,
    scratch: Scratch,
    live: Vec<Holder>,
    /// Those of the other files that a recent commit needs.
    needed: Vec<Holder>,
    /// All the other files that go.
    dead: Vec<Object>,
    feed: Vec<ChangeRows>,
    state: Vec<Object>,
    /// The files that are no part of the table, relative to it.
    pub not_searched: Vec<String>,
    /// Whether the table has ever held anything that is being erased.
    pub has_found: bool,
}

impl<'a> Eraser<'a> {
    /// Searches the files of some contents alone.
    pub fn of_contents(
        contents: &Contents,
        compiled: &'a CompiledRules,
        redaction: &'a dyn Redaction,
        ctx: &'a Context,
    ) -> Result<(Self, Vec<Holder>)> {
        let mut eraser = Self {
            redaction,
            compiled,
            search: Search::new(compiled, redaction),
            ctx,
            scratch: ctx.scratch(),
            live: Vec::new(),
            needed: Vec::new(),
            dead: Vec::new(),
            feed: Vec::new(),
            state: Vec::new(),
            not_searched: Vec::new(),
            has_found: false,
        };
        let mut of_format_1 = Vec::new();
        for entries in contents.files.chunks(REQUESTS_AT_ONCE) {
            let files = table::open_each(entries, |entry| compiled.open(entry, &eraser.scratch))?;
            for (holder, has_to_go) in eraser.search.run(files, true)? {
                match has_to_go {
                    true => eraser.live.push(holder),
                    false => of_format_1.extend(holder.file.is_of_format_1().then_some(holder)),
                }
            }
        }
        eraser.has_found = !eraser.live.is_empty();
        Ok((eraser, of_format_1))
    }

    /// Searches a table's whole folder. With `was_there`, the table is known to have held what is being erased.
    pub fn of_table(
        table: &Table,
        compiled: &'a CompiledRules,
        redaction: &'a dyn Redaction,
        was_there: bool,
        ctx: &'a Context,
    ) -> Result<Self> {
        let (mut eraser, of_format_1) = Self::of_contents(&table.contents, compiled, redaction, ctx)?;
        eraser.has_found |= was_there;
        let folder = Folder::list(table)?;
        eraser.dead = folder.temporary;
        eraser.state = folder.state;
        eraser.not_searched =
            folder.others.iter().map(|file| file.place.relative_to(&table.place).to_owned()).collect();
        let is_needed = needed_files(table)?;
        let newest_first = folder.data.into_iter().sorted_by_key(|file| -file.version.modified).collect_vec();
        let mut undecided = Vec::new();
        for files in newest_first.chunks(REQUESTS_AT_ONCE) {
            undecided.extend(eraser.search_dead(files, &table.place, &is_needed)?);
        }
        if !eraser.has_found {
            return Ok(eraser);
        }
        for files in undecided.chunks(REQUESTS_AT_ONCE) {
            eraser.search_dead(files, &table.place, &is_needed)?;
        }
        for holder in of_format_1 {
            if eraser.search.has_unused_entries(&holder.file)? {
                eraser.live.push(holder);
            }
        }
        Ok(eraser)
    }

    /// A file may hold something without showing it. Until anything has been found, such files are given back undecided.
    fn search_dead(
        &mut self,
        files: &[Object],
        table: &StorePath,
        is_needed: &dyn Fn(&Object) -> bool,
    ) -> Result<Vec<Object>> {
        let entries = files.iter().map(|file| FileEntry::stray(table, file)).collect_vec();
        let opened = table::open_each(&entries, |entry| match self.compiled.open(entry, &self.scratch) {
            Err(error) if error.kind == ErrorKind::Refused => Ok(None),
            file => file.map(Some),
        })?;
        let mut searchable = Vec::new();
        for (entry, file) in entries.iter().zip(opened) {
            match file {
                // A run that was killed has left it unfinished.
                None => self.dead.push(entry.object()),
                Some(file) if entry.is_own() || file.position(self.compiled.layout.scd_id).is_some() => {
                    searchable.push(file)
                }
                Some(_) => self.not_searched.push(entry.add.path.clone()),
            }
        }
        let had_found = self.has_found;
        let mut undecided = Vec::new();
        for (holder, has_to_go) in self.search.run(searchable, false)? {
            let object = holder.file.entry.object();
            let path = holder.file.entry.add.path.clone();
            let is_certain = has_to_go && holder.rows.is_some();
            self.has_found |= is_certain;
            if !is_certain && !had_found {
                undecided.extend((has_to_go || holder.file.is_of_format_1()).then_some(object));
            } else if is_certain && path.starts_with(CHANGE_FOLDER) {
                self.feed.push(ChangeRows { path, rows: holder.row_numbers() });
            } else if has_to_go || self.search.has_unused_entries(&holder.file)? {
                self.needed.extend((is_needed(&object) && !path.starts_with(CHANGE_FOLDER)).then_some(holder));
                self.dead.push(object);
            }
        }
        Ok(undecided)
    }

    /// How many of the table's versions are affected.
    pub fn versions(&self) -> u64 {
        self.live.iter().map(Holder::versions).sum()
    }

    /// The data files that go, in the table or left from its earlier commits.
    pub fn files(&self) -> Vec<Object> {
        self.live.iter().map(|holder| holder.file.entry.object()).chain(self.dead.iter().cloned()).collect()
    }

    /// Puts new files in the place of the table's. `after` has its columns from then on.
    pub fn replace_files(&self, transaction: &mut Transaction, after: &CompiledRules, erasure: &Erasure) -> Result<()> {
        let contents = &transaction.contents;
        let rows =
            contents.files.iter().filter_map(FileEntry::statistics).map(|known| known.num_records as usize).sum();
        let output = transaction.output()?;
        let rewrite = Rewrite {
            redaction: self.redaction,
            before: self.compiled,
            after,
            live: &self.live,
            dead: &self.needed,
            erasure,
            file_rows: self.ctx.tuning.file_rows(rows),
            output,
            budget: &self.ctx.budget,
        };
        let written = rewrite.run()?;
        if !written.stand_ins.0.is_empty() {
            written.stand_ins.save(erasure, output)?;
        }
        let change_files = contents.has_change_feed().then(|| self.write_changes(&rewrite)).transpose()?;
        let replaced: HashSet<_> = self.live.iter().map(|holder| &holder.file.entry.add.path).collect();
        transaction.set_change_files(change_files);
        transaction.contents.files.retain(|file| !replaced.contains(&file.add.path));
        transaction.contents.files.extend(written.files);
        Ok(())
    }

    /// What a row was before holds only its id.
    fn write_changes(&self, rewrite: &Rewrite) -> Result<Vec<table::ChangeFile>> {
        table::check_change_columns(&rewrite.after.layout.schema)?;
        let mut writer = ChangeWriter::new(change_rows::schema(&rewrite.after.layout.schema), rewrite.output);
        let changes_ids = self.redaction.change().is_some_and(|change| change.changes_ids());
        let mut push = |paired| writer.push(&change_rows::labelled(paired)?);
        rewrite.changes(|ids, after| match after {
            Some(after) if !changes_ids => push(Paired::Both(ids, after)),
            Some(after) => push(Paired::OnlyBefore(ids)).and_then(|()| push(Paired::OnlyAfter(after))),
            None => push(Paired::OnlyBefore(ids)),
        })?;
        writer.finish()
    }

    /// Records the erasure, and lists what its purge does. The state must have its final journals.
    ///
    /// In the change data feed, an affected row keeps its id and the `kept_columns`.
    pub fn conclude(
        self,
        transaction: &mut Transaction,
        erasure: Erasure,
        mut kept_columns: Vec<String>,
    ) -> Result<()> {
        let place = transaction.place().clone();
        let layout = &self.compiled.layout;
        let name = |column: usize| layout.schema.field(column).name().clone();
        let mut deleted = self.files();
        let state = &mut transaction.contents.state;
        state.record_erasure(&Erasure {
            versions: Some(self.versions()),
            found_nothing: !self.has_found,
            ..erasure.clone()
        })?;
        let mut kept_bounds = Vec::new();
        if self.has_found {
            state.erased_in = Some(erasure.version);
            let kept = state.journal_files();
            deleted.extend(
                self.state.into_iter().filter(|file| !kept.iter().any(|path| path == file.place.relative_to(&place))),
            );
        } else {
            // A rollback in a history of format 1 goes by these.
            kept_bounds = vec![name(layout.valid_from), name(layout.valid_to)];
        }
        kept_columns.push(name(layout.scd_id));
        transaction.count_as_deleted(&deleted);
        let deleted = deleted.iter().map(|file| file.place.relative_to(&place).to_owned()).collect();
        Purge { deleted, scrubbed: self.feed, kept_columns, kept_bounds }.save(&erasure, transaction.output()?)
    }
}

/// Tells whether one of the last commits has a file, or needs it in place of one.
fn needed_files(table: &Table) -> Result<impl Fn(&Object) -> bool> {
    let oldest = table::versions(&table.place)?.first().map_or(table.version, |(version, _)| *version);
    let first =
        table.version.saturating_sub(MOST_COMMITS).max(table.contents.state.vacuumed_before.unwrap_or(0)).max(oldest);
    let paths = match table::references_since(table, first) {
        // An erasure must not wait for a damaged log to be mended.
        Err(error) if error.kind == ErrorKind::Refused => HashSet::new(),
        paths => paths?,
    };
    Ok(move |file: &Object| {
        let stands_in = ErasureFile::of(file).is_some_and(|(_, version)| first < version && version <= table.version);
        stands_in || paths.contains(file.place.relative_to(&table.place))
    })
}
