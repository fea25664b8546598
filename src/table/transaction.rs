//! The only way to change a table: new contents, the files written for them, and the checks that every commit passes.

use itertools::Itertools;
use parking_lot::Mutex;

use super::commit::Account;
use super::{
    Applied, ChangeFile, CleanUp, Contents, FileEntry, Table, UncommittedFiles, commit, folder, properties, protocol,
};
use crate::model::{Error, Micros, Result, Snapshot};
use crate::parallel::{alongside, for_each_request};
use crate::runtime::{IoTask, check_cancelled, spawn_io};
use crate::storage::{Object, StorePath};

/// The command that a commit records in the Delta log.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Snapshot,
    Backfill,
    Import,
    Rollback,
    Replay,
    Erase,
    Vacuum,
    Repair,
}

/// A table's next version in the making. Dropping it deletes the files that it has not committed.
pub struct Transaction {
    /// What the table will hold. A new table has no columns at first.
    pub contents: Contents,
    place: StorePath,
    /// The version that the next commit builds on.
    base: Option<Table>,
    output: UncommittedFiles,
    /// Whether the folder has to be marked as a new table's before any file is written.
    needs_marker: Mutex<bool>,
    /// Deleted once the commit has landed.
    doomed: Vec<Object>,
    /// The bytes of the data files that are deleted after the commit, by this or by a purge.
    deleted_bytes: u64,
    /// The rows that the next commit changes, if the table has a change data feed.
    change_files: Option<Vec<ChangeFile>>,
    /// Is being planned in the background, for the next commit.
    clean_up: Mutex<Option<IoTask<Result<CleanUp>>>>,
    account: Account,
    is_dry_run: bool,
    now: Micros,
}

impl Transaction {
    /// Starts a new table in a folder that holds nothing else.
    pub fn create(place: &StorePath, now: Micros) -> Result<Self> {
        folder::check_vacant(place)?;
        let mut transaction = Self::new(place.clone(), None, now);
        transaction.contents.state.cleans_up = true;
        Ok(transaction)
    }

    /// Starts a change to a table, unless it has Delta features that a commit of ours would break.
    pub fn update(table: Table, now: Micros) -> Result<Self> {
        protocol::check_writable(&table.protocol, &table.metadata).map_err(|error| error.within(&table.place))?;
        Ok(Self::new(table.place.clone(), Some(table), now))
    }

    fn new(place: StorePath, base: Option<Table>, now: Micros) -> Self {
        Self {
            contents: base.as_ref().map_or_else(Contents::empty, |base| base.contents.clone()),
            output: UncommittedFiles::new(&place, now),
            needs_marker: Mutex::new(base.is_none()),
            doomed: Vec::new(),
            deleted_bytes: 0,
            change_files: None,
            clean_up: Mutex::default(),
            account: Account::default(),
            is_dry_run: false,
            place,
            base,
            now,
        }
    }

    /// The same transaction for a dry run: it writes its files to `folder`, and cannot commit.
    pub fn writing_to(self, folder: &StorePath) -> Self {
        Self {
            output: UncommittedFiles::new(folder, self.now),
            needs_marker: Mutex::new(false),
            is_dry_run: true,
            ..self
        }
    }

    pub fn place(&self) -> &StorePath {
        &self.place
    }

    pub fn base(&self) -> Option<&Table> {
        self.base.as_ref()
    }

    /// The number that the next commit will have.
    pub fn version(&self) -> u64 {
        self.base.as_ref().map_or(0, |base| base.version + 1)
    }

    /// Where to write new files.
    pub fn output(&self) -> Result<&UncommittedFiles> {
        let mut needs_marker = self.needs_marker.lock();
        if *needs_marker {
            self.output.put(&folder::new_marker(), Default::default())?;
            *needs_marker = false;
        }
        Ok(&self.output)
    }

    /// Deletes the data files written so far that the contents do not name.
    pub fn prune(&self) {
        self.output.prune(&self.contents.files);
    }

    /// Sets the table properties and the descriptions that a snapshot's config asks for.
    pub fn configure(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.account.descriptions = snapshot.listing.descriptions.clone();
        properties::configure(&mut self.contents, snapshot)
    }

    /// Enters an extract in the ledger, and in the next commit's `commitInfo`.
    pub fn record(&mut self, applied: &Applied) -> Result<()> {
        self.account.extracts.push(applied.clone());
        self.contents.state.record(applied)
    }

    pub fn set_change_files(&mut self, files: Option<Vec<ChangeFile>>) {
        self.change_files = files;
    }

    /// Has the next commit delete what has expired, if the table cleans up after itself. Its failure fails nothing else.
    pub fn clean_up(&mut self) {
        let Some(table) = self.base.clone().filter(|_| self.contents.cleans_up() && !self.is_dry_run) else { return };
        let retention = self.contents.retention();
        let now = self.now;
        self.clean_up.get_mut().get_or_insert_with(|| spawn_io(move || CleanUp::plan(&table, retention, now)));
    }

    /// Deletes files after the commit. They must have been listed before it, and the contents must not name them.
    pub fn delete_afterwards(&mut self, files: Vec<Object>) {
        self.count_as_deleted(&files);
        self.doomed.extend(files);
    }

    /// Leaves files that something else deletes after the commit out of the table's dead bytes.
    pub fn count_as_deleted(&mut self, files: &[Object]) {
        self.deleted_bytes += files.iter().filter(|file| folder::is_parquet(file)).map(Object::size).sum::<u64>();
    }

    /// Makes the contents the table's next commit, on which this transaction then builds.
    ///
    /// After a conflict the commit has certainly not landed. After any other error it may have.
    pub fn commit(&mut self, operation: Operation) -> Result<&Table> {
        if self.is_dry_run {
            return Err(Error::internal("a dry run tried to commit"));
        }
        let mut contents = self.contents.clone();
        properties::cover_deletion_vectors(&mut contents);
        contents.state.dead_bytes = self.dead_bytes();
        let clean_up = self.clean_up.get_mut().take().and_then(|plan| plan.wait().flatten().ok()).unwrap_or_default();
        clean_up.announce(&mut contents);
        let change_files = self.change_files.take();
        let output = self.output()?;
        // These take a round trip or two each, while the last data files are still on their way.
        let is_store_tried = self.base.as_ref().is_some_and(|base| base.is_own_commit);
        let try_store = || if is_store_tried { Ok(()) } else { commit::check_conditional_writes(&self.place) };
        let journals = contents.state.journals().into_iter().filter(|journal| journal.needs_saving()).collect_vec();
        let save = || for_each_request(journals.into_iter(), true, |journal| journal.save(output));
        let list_markers = || self.base.is_none().then(|| folder::markers(&self.place));
        let (tried, (markers, saved)) = alongside(try_store, || alongside(list_markers, save));
        tried.and(saved)?;
        let prepared = commit::prepare(
            &self.place,
            self.base.as_ref(),
            contents,
            change_files.as_deref(),
            operation,
            &self.account,
            self.now,
        )?;
        check_cancelled()?;
        let table = self.output.hand_over(|| prepared.write())?;
        // `vacuum` removes those that this fails to.
        _ = markers.into_iter().flatten().flatten().try_for_each(|marker| marker.place.delete());
        _ = clean_up.carry_out();
        self.contents = table.contents.clone();
        self.account.extracts.clear();
        let table = self.base.insert(table);
        for_each_request(std::mem::take(&mut self.doomed).into_iter(), !self.place.is_local(), |file| {
            file.place.delete()
        })?;
        Ok(table)
    }

    /// The bytes of the data files that are left over once the commit has landed.
    fn dead_bytes(&self) -> u64 {
        let kept: std::collections::HashSet<_> = self.contents.files.iter().map(|file| &file.add.path).collect();
        let before = self.base.iter().flat_map(|base| &base.contents.files);
        let removed: u64 = before.filter(|file| !kept.contains(&file.add.path)).map(FileEntry::size).sum();
        (self.contents.state.dead_bytes + removed).saturating_sub(self.deleted_bytes)
    }
}
