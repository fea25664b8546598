//! When the events of a change log happened, which tells a replay the files that it must read.

use serde::{Deserialize, Serialize};

use crate::model::Micros;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EventTimes {
    /// The latest of each part, by its number in the job. It ends with the last part that has an event.
    pub latest_by_part: Vec<Option<Micros>>,
    pub earliest: Option<Micros>,
    /// Of the events that came after a later one of their key, and so changed nothing.
    pub earliest_late: Option<Micros>,
}

fn earlier(a: Option<Micros>, b: Option<Micros>) -> Option<Micros> {
    a.into_iter().chain(b).min()
}

impl EventTimes {
    pub fn add(&mut self, part: usize, time: Micros, is_late: bool) {
        self.raise(part, Some(time));
        self.earliest = earlier(self.earliest, Some(time));
        self.earliest_late = earlier(self.earliest_late, is_late.then_some(time));
    }

    pub fn merge(&mut self, other: &Self) {
        other.latest_by_part.iter().enumerate().for_each(|(part, time)| self.raise(part, *time));
        self.earliest = earlier(self.earliest, other.earliest);
        self.earliest_late = earlier(self.earliest_late, other.earliest_late);
    }

    pub fn latest(&self) -> Option<Micros> {
        self.latest_by_part.iter().copied().max().flatten()
    }

    fn raise(&mut self, part: usize, time: Option<Micros>) {
        if self.latest_by_part.len() <= part {
            self.latest_by_part.resize(part + 1, None);
        }
        self.latest_by_part[part] = self.latest_by_part[part].max(time);
    }
}
