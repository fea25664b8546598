//! What stands in for a data file that an erasure deleted, so that the changes since an earlier commit can still be told.
//!
//! A stand-in holds no value. It says where each of the file's rows is now: in the table's new files, or in a file of the
//! erasure's own, where an erased row has nothing but its id. So all the spliced copies of a file share one set of rows.

use std::collections::{BTreeMap, HashMap};

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::{DataFile, Erasure, ErasureFile, FileEntry, Layout, Table, UncommittedFiles, deletion_vector, row_set};
use crate::model::{Error, Result};
use crate::storage::{Scratch, StorePath};

/// Where a run of rows starts in a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Destination {
    pub path: String,
    pub first_row: u64,
}

/// What became of one span of a deleted file. The sets hold offsets in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MovedSpan {
    pub first_row: u64,
    pub rows: u64,
    /// Has the rows that are not `dropped`, in order.
    pub in_table: Option<Destination>,
    /// Has the rows that are `dropped` or `erased`, in order.
    pub aside: Option<Destination>,
    #[serde(with = "row_set")]
    pub dropped: RoaringTreemap,
    #[serde(with = "row_set")]
    pub erased: RoaringTreemap,
    /// These were open in the deleted file, and are closed where they are now.
    #[serde(with = "row_set")]
    pub open: RoaringTreemap,
}

/// By the paths of the deleted files.
#[derive(Default, Serialize, Deserialize)]
pub struct StandIns(pub HashMap<String, Vec<MovedSpan>>);

/// The rows of one file that stand for those of another.
#[derive(Default)]
struct Chosen {
    rows: RoaringTreemap,
    open: RoaringTreemap,
}

impl StandIns {
    pub fn save(&self, erasure: &Erasure, output: &UncommittedFiles) -> Result<()> {
        output.put(&erasure.path_of(ErasureFile::StandIns), serde_json::to_vec(self).map_err(Error::internal)?.into())
    }

    /// Those of the erasures after a commit.
    pub fn since(table: &Table, version: u64) -> Result<Self> {
        let mut all = Self::default();
        for erasure in table.contents.state.erasures(&table.place)?.iter().filter(|erasure| erasure.version > version) {
            let bytes = table.place.join(&erasure.path_of(ErasureFile::StandIns)).read()?;
            // Without them, the commit counts as too old.
            all.0.extend(bytes.and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok()).unwrap_or_default().0);
        }
        Ok(all)
    }

    /// Opens a data file of a commit with this `layout`, or the files that stand in for it.
    pub fn open(&self, entry: &FileEntry, layout: &Layout, scratch: &Scratch) -> Result<Vec<DataFile>> {
        let Some(spans) = self.0.get(&entry.add.path) else {
            return Ok(vec![DataFile::open(entry, &layout.schema, scratch)?]);
        };
        let mut chosen = Chosen::default();
        chosen.rows.insert_range(0..spans.iter().map(|span| span.rows).sum());
        chosen.rows -= deletion_vector::read_deletion_vector(entry)?;
        self.open_chosen(&entry.folder, &entry.add.path, chosen, layout, scratch)
    }

    /// A later erasure may have deleted the file that stood in after an earlier one.
    fn open_chosen(
        &self,
        table: &StorePath,
        path: &str,
        chosen: Chosen,
        layout: &Layout,
        scratch: &Scratch,
    ) -> Result<Vec<DataFile>> {
        if let Some(spans) = self.0.get(path) {
            let mut files = Vec::new();
            for (path, chosen) in follow(spans, &chosen) {
                files.extend(self.open_chosen(table, path, chosen, layout, scratch)?);
            }
            return Ok(files);
        }
        let place = table.join(path);
        let object = place.head()?.ok_or_else(|| Error::refused(format!("{place} is gone")))?;
        let file = DataFile::open(&FileEntry::stray(table, &object), &layout.schema, scratch)?;
        Ok(vec![file.restricted_to(&chosen.rows).reopening(chosen.open, layout)])
    }
}

/// Where the `chosen` rows of a deleted file went, by path.
fn follow<'a>(spans: &'a [MovedSpan], chosen: &Chosen) -> BTreeMap<&'a str, Chosen> {
    let mut files: BTreeMap<&str, Chosen> = BTreeMap::new();
    for span in spans {
        let aside = &span.dropped | &span.erased;
        for (destination, is_aside) in [(&span.in_table, false), (&span.aside, true)] {
            let Some(Destination { path, first_row }) = destination else { continue };
            let is_there =
                |offset: &u64| if is_aside { aside.contains(*offset) } else { !span.dropped.contains(*offset) };
            let there = files.entry(path).or_default();
            for (offset, new_row) in (0..span.rows).filter(is_there).zip(*first_row..) {
                let row = span.first_row + offset;
                if !chosen.rows.contains(row) || aside.contains(offset) != is_aside {
                    continue;
                }
                there.rows.insert(new_row);
                if (span.open.contains(offset) || chosen.open.contains(row)) && !span.erased.contains(offset) {
                    there.open.insert(new_row);
                }
            }
        }
    }
    files.retain(|_, chosen| !chosen.rows.is_empty());
    files
}
