//! The tasks of each stage. They call what a local run calls, and only get their input and send their output otherwise.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use itertools::Itertools;

use super::mail::{Letters, Mailbox, Message, Report, Stage, Topic, parse};
use super::order::Order;
use crate::columnar::in_parallel;
use crate::engine::Job;
use crate::engine::changes::Changes;
use crate::engine::matching::{self, Partition};
use crate::engine::scan::{self, ExtractNotes, StoredNotes, Wanted};
use crate::engine::shuffle::Buckets;
use crate::engine::write::{self, HeadStart, Stored};
use crate::model::{Error, Result};
use crate::storage::{Place, Stores};
use crate::table::Output;

/// A write task moves its changes to scratch space this much at a time.
const CHANGE_BYTES: usize = 8 << 20;

pub type Send<'a> = &'a (dyn Fn(Message) -> Result<()> + Sync);

/// Runs the tasks of `stage` that have mail. Each one's failure goes into its report.
pub fn work(order: &str, stage: Stage, mut mail: Mailbox, stores: &Stores, send: Send) -> Result<()> {
    mail.seal()?;
    let Some(first) = mail.tasks().first() else { return Ok(()) };
    let loaded = Order::load(order, stores).and_then(|mut order| {
        if stage == Stage::Match {
            order.read_hidden_events(stores, mail.scratch())?;
        }
        Ok(order)
    });
    let order = match loaded {
        Ok(order) => order,
        Err(error) => {
            let error = error
                .within("an executor cannot read the table's folder")
                .hint("nothing was written; executors take their credentials and endpoint from their own environment");
            let report = Report { stage, task: *first, failure: Some(error), ..Report::default() };
            return send(Message::notes(Stage::Driver, 0, 0, &report)?);
        }
    };
    let owners = owners(&order);
    let run = |number: &u32| {
        let task = Task { order: &order, owners: &owners, mail: &mail, stores, send, number: *number, sent: 0.into() };
        let mut report = Report { stage, task: *number, ..Report::default() };
        let done = match stage {
            Stage::Scan => task.scan(&mut report),
            Stage::Match => task.match_keys(&mut report),
            Stage::Write | Stage::Driver => task.write(&mut report),
        };
        report.failure = done.err();
        report.bytes_sent = task.sent.load(Relaxed);
        if report.failure.is_some() && stage != Stage::Write {
            task.tell_all(Stage::Write, Topic::Halt)?;
        }
        send(Message::notes(Stage::Driver, *number as usize, 0, &report)?)
    };
    // Only a match task keeps to one core.
    if stage == Stage::Match { in_parallel(mail.tasks(), run).map(drop) } else { mail.tasks().iter().try_for_each(run) }
}

/// For each part of the job, the write task that its changes go to.
fn owners(order: &Order) -> Vec<Option<usize>> {
    let mut owners = vec![None; order.scans.last().map_or(0, |parts| parts.end)];
    let parts_of = order.scanned.iter().map(|scanned| (scanned.file, scanned.parts.clone())).into_group_map();
    for (task, share) in order.shares.iter().enumerate() {
        let stored = share.files.iter().filter_map(|file| parts_of.get(file)).flatten();
        stored.chain([&share.parts]).for_each(|parts| owners[parts.clone()].fill(Some(task)));
    }
    owners
}

struct Task<'a> {
    order: &'a Order,
    owners: &'a [Option<usize>],
    mail: &'a Mailbox,
    stores: &'a Stores,
    send: Send<'a>,
    number: u32,
    sent: AtomicU64,
}

impl Task<'_> {
    fn with_job<T>(&self, parts: &Range<usize>, work: impl FnOnce(&Job, &Place) -> Result<T>) -> Result<T> {
        self.order.with_job(parts, self.stores, self.mail.scratch(), work)
    }

    fn tell_all(&self, stage: Stage, topic: Topic) -> Result<()> {
        let tasks = 0..self.order.task_counts()[stage as usize];
        tasks.into_iter().try_for_each(|task| (self.send)(Message::new(stage, task, topic, 0, &[])))
    }

    fn send_rows(&self, stage: Stage, task: usize, part: usize, rows: &[u8]) -> Result<()> {
        self.sent.fetch_add(rows.len() as u64, Relaxed);
        if rows.is_empty() { Ok(()) } else { (self.send)(Message::new(stage, task, Topic::Rows, part, rows)) }
    }

    fn send_records(&self, part: usize, records: &Buckets) -> Result<()> {
        records.0.iter().enumerate().try_for_each(|(task, rows)| self.send_rows(Stage::Match, task, part, rows))
    }

    fn open_mail(&self, report: &mut Report, mut on_rows: impl FnMut(u32, Bytes) -> Result<()>) -> Result<Letters> {
        self.mail.open(self.number, |part, rows| {
            report.bytes_received += rows.len() as u64;
            on_rows(part, rows)
        })
    }

    fn scan(&self, report: &mut Report) -> Result<()> {
        let order = self.order;
        let parts = &self.order.scans[self.number as usize];
        if self.number == 0 {
            [Stage::Match, Stage::Write].into_iter().try_for_each(|stage| self.tell_all(stage, Topic::Wake))?;
        }
        self.with_job(parts, |job, _| {
            let extracted = job.parts().zip(0..).filter(|(_, number)| parts.contains(number));
            report.notes = in_parallel(extracted, |((step, part), number)| {
                let scanned = scan::extract_part(job, step, part, None, order.partitions)?;
                self.send_records(number, &scanned.records)?;
                for task in (0..order.partitions).filter(|_| !scanned.notes.scopes.is_empty()) {
                    (self.send)(Message::notes(Stage::Match, task, number, &scanned.notes.scopes)?)?;
                }
                Ok(ExtractNotes { scopes: HashSet::new(), ..scanned.notes })
            })?;
            if report.notes.iter().any(ExtractNotes::has_faults) {
                self.tell_all(Stage::Write, Topic::Halt)?;
            }

            for scanned in
                order.scanned.iter().filter(|scanned| scanned.parts.clone().any(|part| parts.contains(&part)))
            {
                let file = job.plan.open(&job.files[scanned.file], job.scratch)?;
                let spans = file.spans.iter().zip(scanned.parts.clone()).filter(|(_, number)| parts.contains(number));
                in_parallel(spans, |(span, number)| {
                    let wanted =
                        scanned.history_after.map_or(Wanted::by(job), |earliest| Wanted::of_history(job, earliest));
                    let (records, notes) =
                        scan::stored_part(job.plan, job.stored_layout, &file, span, wanted, order.partitions)?;
                    self.send_records(number, &records)?;
                    let owner = self.owners[number];
                    owner.map_or(Ok(()), |task| (self.send)(Message::notes(Stage::Write, task, number, &notes)?))
                })?;
            }
            Ok(())
        })
    }

    fn match_keys(&self, report: &mut Report) -> Result<()> {
        let mut lists = Vec::new();
        let letters = self.open_mail(report, |part, rows| {
            lists.push((part, rows));
            Ok(())
        })?;
        lists.sort_by_key(|(part, _)| *part);
        self.with_job(&(0..0), |job, _| {
            let mut scopes = Vec::new();
            let mut notes = letters.notes.iter();
            let mut end = 0;
            for step in job.steps {
                end += step.extract.parts().len() as u32;
                let of_step = notes.take_while_ref(|(part, _)| *part < end).map(|(_, json)| parse::<Vec<u64>>(json));
                scopes.push(of_step.flatten_ok().collect::<Result<HashSet<_>>>()?);
            }
            let (changes, findings) =
                matching::partition(job, &Partition::of(job, &lists, &scopes), self.owners.len())?;
            report.findings = findings;
            if report.findings.has_faults() || report.findings.needs_history(self.order.end_of_history).is_some() {
                return self.tell_all(Stage::Write, Topic::Halt);
            }
            let owned = changes.0.iter().zip(self.owners).enumerate();
            let mut owned = owned.filter_map(|(part, (changes, owner))| Some((part, changes, (*owner)?)));
            owned.try_for_each(|(part, changes, task)| self.send_rows(Stage::Write, task, part, changes))
        })
    }

    fn write(&self, report: &mut Report) -> Result<()> {
        let order = self.order;
        let share = &self.order.shares[self.number as usize];
        let empty = || Buckets::new(self.owners.len(), 0);
        let mut sealed = Vec::new();
        let mut loose = empty();
        let mut loose_bytes = 0;
        let letters = self.open_mail(report, |part, changes| {
            loose.0[part as usize].extend_from_slice(&changes);
            loose_bytes += changes.len();
            if loose_bytes >= CHANGE_BYTES {
                sealed.push(std::mem::replace(&mut loose, empty()).seal(self.mail.scratch())?);
                loose_bytes = 0;
            }
            Ok(())
        })?;
        sealed.push(loose.seal(self.mail.scratch())?);
        if letters.is_halted {
            // The driver finds the reason first, and so never passes this on.
            return Err(Error::internal("a write task was halted without a reason"));
        }
        self.with_job(&share.parts, |job, table| {
            let scanned = order.scanned.iter().filter(|scanned| share.files.contains(&scanned.file));
            let stored = in_parallel(scanned, |scanned| {
                let notes = letters.notes.iter().filter(|(part, _)| scanned.parts.contains(&(*part as usize)));
                let notes: Vec<StoredNotes> = notes.map(|(_, json)| parse(json)).try_collect()?;
                Ok(Stored::new(job.plan.open(&job.files[scanned.file], job.scratch)?, scanned.parts.start, &notes))
            })?;
            let files = share.files.iter().map(|file| job.files[*file].clone()).collect_vec();
            let job = Job { files: &files, ..*job };
            let output = Output::new(table, 0);
            let files = write::all(&job, &stored, &[], &Changes(sealed), order.keys, &output, HeadStart::default())?;
            report.files = output.hand_over(|| Ok(files.into_iter().map(|file| file.add).collect()))?;
            Ok(())
        })
    }
}
