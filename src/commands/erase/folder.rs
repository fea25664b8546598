//! Sorting out everything that lies in a table's folder, whichever engine put it there.

use std::collections::HashSet;

use crate::model::Result;
use crate::storage::Object;
use crate::table::{self, ErasureFile, JOB_ENDING, LOG_FOLDER, Table};

/// What the folder holds beside the log and the table's own data files.
#[derive(Default)]
pub struct Folder {
    /// Parquet files: those of earlier commits and of the change data feed, and those that no commit names.
    pub data: Vec<Object>,
    /// What a writer had not finished.
    pub temporary: Vec<Object>,
    /// Journals, and descriptions of jobs.
    pub state: Vec<Object>,
    /// What is no part of a Delta table, and so is left alone.
    pub others: Vec<Object>,
}

impl Folder {
    /// As in a vacuum, this comes before the commit, which stops any running job from adding one of the files to the table.
    pub fn list(table: &Table) -> Result<Self> {
        let files = table.place.list()?;
        let path = |file: &Object| file.place.relative_to(&table.place).to_owned();
        let live: HashSet<_> = table.contents.files.iter().map(|file| file.add.path.as_str()).collect();
        let below_log = format!("/{LOG_FOLDER}/");
        let inner_tables = files.iter().filter_map(|file| Some(format!("{}/", path(file).split_once(&below_log)?.0)));
        let inner_tables: HashSet<_> = inner_tables.collect();

        let mut folder = Self::default();
        for file in files {
            let path = path(&file);
            let name = file.place.name();
            let is_hadoops_checksum = name.starts_with('.') && name.ends_with(".crc");
            let is_in_log = path.starts_with(&below_log[1..]);
            let list = match () {
                _ if live.contains(path.as_str()) => continue,
                _ if inner_tables.iter().any(|inner| path.starts_with(inner)) => &mut folder.others,
                _ if name.ends_with(".tmp") && (is_in_log || name.starts_with('.')) => &mut folder.temporary,
                _ if is_in_log && name.contains('#') => &mut folder.temporary,
                _ if table::is_journal(&file) || name.ends_with(JOB_ENDING) => &mut folder.state,
                _ if matches!(ErasureFile::of(&file), Some((ErasureFile::Rows, _))) => &mut folder.data,
                _ if is_in_log || path.starts_with("_lakesnap/") || file.size() == 0 => continue,
                _ if is_hadoops_checksum || table::is_deletion_vector(&file) => continue,
                // Trino's have no ending.
                _ if table::is_parquet(&file) || starts_as_parquet(&file)? => &mut folder.data,
                _ => &mut folder.others,
            };
            list.push(file);
        }
        Ok(folder)
    }
}

fn starts_as_parquet(file: &Object) -> Result<bool> {
    Ok(file.read(0..file.size().min(4))? == b"PAR1"[..])
}
