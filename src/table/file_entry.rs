//! One data file, as the log lists it.

use arrow::datatypes::Schema;
use deltalake::kernel::Add;

use super::uncommitted_files::PendingWrite;
use super::{FileStatistics, Layout};
use crate::model::Micros;
use crate::storage::{Object, ObjectVersion, StorePath};

const OWN_PREFIX: &str = "lakesnap-";

#[derive(Clone, Debug)]
pub struct FileEntry {
    /// The table's folder, or a dry run's temporary one.
    pub folder: StorePath,
    pub add: Add,
    /// Present only for files that lakesnap wrote: another writer's are not believed.
    statistics: Option<FileStatistics>,
    /// Present if the file may still be on its way to an object store.
    pub(super) upload: Option<PendingWrite>,
}

impl FileEntry {
    pub fn new(folder: &StorePath, add: Add) -> Self {
        let statistics = add.stats.as_deref().filter(|_| Self::is_own_name(&add.path)).and_then(FileStatistics::parse);
        Self { folder: folder.clone(), add, statistics, upload: None }
    }

    /// A file that no log lists.
    pub fn stray(folder: &StorePath, object: &Object) -> Self {
        let path = object.place.relative_to(folder).to_owned();
        Self::new(folder, Add { path, size: object.size() as i64, ..Add::default() })
    }

    pub fn new_name() -> String {
        format!("{OWN_PREFIX}{}.parquet", uuid::Uuid::new_v4())
    }

    pub fn is_own_name(path: &str) -> bool {
        path.starts_with(OWN_PREFIX)
    }

    pub fn is_own(&self) -> bool {
        Self::is_own_name(&self.add.path)
    }

    pub fn place(&self) -> StorePath {
        self.folder.join(&self.add.path)
    }

    pub fn object(&self) -> Object {
        self.place().pinned(ObjectVersion::of_size(self.size()))
    }

    pub fn size(&self) -> u64 {
        self.add.size as u64
    }

    pub fn statistics(&self) -> Option<&FileStatistics> {
        self.statistics.as_ref()
    }

    /// Believes `statistics` in place of the log's.
    pub(super) fn believe(&mut self, statistics: Option<FileStatistics>) {
        self.statistics = statistics;
    }

    /// Drops the statistics of all other columns.
    pub(super) fn keep_statistics_of(&mut self, columns: &Schema) {
        if let Some(statistics) = &mut self.statistics {
            statistics.keep_only(columns);
            self.add.stats = Some(statistics.to_json());
        }
    }

    /// Whether a deletion vector has taken some of its rows out of the table.
    pub fn has_deletion_vector(&self) -> bool {
        self.add.deletion_vector.is_some()
    }

    /// No version in the file has a later `dbt_valid_to`, if that is known.
    pub fn latest_end(&self, layout: &Layout) -> Option<Micros> {
        Some(self.statistics()?.time_bounds(layout.schema.field(layout.valid_to).name())?.1)
    }

    /// How many versions in the file have a NULL `dbt_valid_to`, if that is known.
    pub fn null_ends(&self, layout: &Layout) -> Option<u64> {
        self.statistics()?.nulls(layout.schema.field(layout.valid_to).name())
    }

    /// False only when the statistics show that every version in the file is closed.
    pub fn may_hold_open(&self, layout: &Layout) -> bool {
        let ends_early =
            |end| layout.valid_to_current.is_none_or(|current| end < current && layout.end(Some(end)).is_some());
        !(self.null_ends(layout) == Some(0) && self.latest_end(layout).is_some_and(ends_early))
    }

    /// The data file and the file of its deletion vector, relative to the table.
    pub fn paths(&self) -> impl Iterator<Item = String> {
        std::iter::once(self.add.path.clone())
            .chain(self.add.deletion_vector.as_ref().and_then(super::deletion_vector::path_of))
    }

    /// Delta knows a file by its path and its deletion vector together.
    pub(super) fn id(&self) -> (&str, Option<(&str, Option<i32>)>) {
        (
            &self.add.path,
            self.add
                .deletion_vector
                .as_ref()
                .map(|descriptor| (descriptor.path_or_inline_dv.as_str(), descriptor.offset)),
        )
    }
}
