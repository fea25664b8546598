//! The match's changes, gathered by the part that holds their rows.

use super::shuffle::ShuffleBlock;
use super::shuffle_record::Change;
use crate::model::Result;

/// The least that a change takes as a record.
const CHANGE_BYTES: usize = 14;

/// One for each partition.
pub struct Changes(pub Vec<ShuffleBlock>);

impl Changes {
    pub fn touch(&self, part: usize) -> bool {
        self.0.iter().any(|block| block.size(part) > 0)
    }

    /// In row order.
    pub fn of(&self, part: usize) -> Result<Vec<(u32, Change)>> {
        let mut changes = Vec::with_capacity(self.0.iter().map(|block| block.size(part)).sum::<usize>() / CHANGE_BYTES);
        for block in &self.0 {
            changes.extend(Change::read_all(&block.read(part)?));
        }
        let rows = changes.iter().map(|(row, _)| *row as usize + 1).max().unwrap_or(0);
        if changes.len() < rows / 8 {
            changes.sort_by_key(|(row, _)| *row);
            return Ok(changes);
        }
        // When most rows change, as in a first load, counting each row's changes is quicker than comparing them.
        let mut places = vec![0_u32; rows + 1];
        changes.iter().for_each(|(row, _)| places[*row as usize + 1] += 1);
        (1..rows).for_each(|row| places[row] += places[row - 1]);
        let mut order = vec![0; changes.len()];
        for (index, (row, _)) in changes.iter().enumerate() {
            order[places[*row as usize] as usize] = index as u32;
            places[*row as usize] += 1;
        }
        Ok(order.into_iter().map(|index| changes[index as usize]).collect())
    }
}
