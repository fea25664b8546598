//! Random mishaps befall the extracts before each command, and no stored version is lost without the flag.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::Sandbox;

const DAYS: usize = 6;

struct Source {
    rng: Rng,
    is_log: bool,
    /// The day on which each key last changed.
    rows: BTreeMap<usize, usize>,
    /// Every file as it was first written.
    written: Vec<(String, String)>,
}

impl Source {
    fn write_day(&mut self, sandbox: &Sandbox, day: usize) {
        for id in 0..12 {
            match self.rng.u8(..12) {
                0 if !self.is_log => _ = self.rows.remove(&id),
                draw if draw < 5 || day == 1 => _ = self.rows.insert(id, day),
                _ => {}
            }
        }
        for part in 0..2 {
            let rows = self.rows.iter().filter(|(id, changed)| *id % 2 == part && (!self.is_log || **changed == day));
            let lines: String =
                rows.map(|(id, changed)| format!("{id},2026-01-0{changed},value {id} of day {changed}\n")).collect();
            let file = (format!("d/2026-01-0{day}/{part}.csv"), format!("id,u,v\n{lines}"));
            sandbox.put(&file.0, &file.1);
            self.written.push(file);
        }
    }

    /// Says what happened.
    fn mishap(&mut self, sandbox: &Sandbox) -> String {
        let (name, text) = self.rng.choice(&self.written).unwrap();
        let kind = self.rng.choice(["cut", "emptied", "overwritten", "removed", "restored", "restored"]).unwrap();
        match kind {
            "cut" => _ = sandbox.put(name, &text[..self.rng.usize(..text.len())]),
            "emptied" => _ = sandbox.put(name, ""),
            "overwritten" => _ = sandbox.put(name, &self.written[self.written.len() - 1 - self.rng.usize(..2)].1),
            "removed" => sandbox.put(name, "").delete(name),
            _ => _ = sandbox.put(name, text),
        }
        if kind != "removed" && self.rng.bool() {
            sandbox.age(name, 86_400);
        }
        format!("{name} {kind}")
    }
}

/// The values of the stored versions. A tombstone only repeats those of another.
fn values(sandbox: &Sandbox) -> Vec<String> {
    if sandbox.commits("t") == 0 { Vec::new() } else { sandbox.table("t").lines("id,v") }
}

#[test]
fn no_stored_version_is_lost_without_the_flag() {
    let seeds = std::env::var("LAKESNAP_SEEDS").map_or(1, |factor| factor.parse().unwrap()) * 12;
    let mut rebuilds = [0, 0];
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let is_log = seed % 3 == 0;
        let strategy = rng.choice(["strategy: check, check_cols: all", "strategy: timestamp"]).unwrap();
        let deletes = rng.choice(["ignore", "invalidate", "new_record"]).unwrap();
        let extract = if is_log { "changes" } else { "full" };
        let sandbox = Sandbox::new();
        let config = format!("unique_key: id, updated_at: u, {strategy}, hard_deletes: {deletes}, extract: {extract}");
        sandbox.snapshot("t", "d/{as_of}/", &config);
        let mut source = Source { rng: rng.fork(), is_log, rows: BTreeMap::new(), written: Vec::new() };
        let mut story = vec![config];
        for day in 1..=DAYS {
            source.write_day(&sandbox, day);
            for command in ["snapshot", "backfill --rebuild"] {
                if day > 1 && rng.u8(..3) == 0 {
                    story.push(source.mishap(&sandbox));
                }
                let before = values(&sandbox);
                let run = sandbox.run(command);
                story.push(format!("{command} exits {}", run.code));
                let after = values(&sandbox);
                assert!(run.code <= 1, "seed {seed}: {story:?}\n{run}");
                assert!(before.iter().all(|version| after.contains(version)), "seed {seed}: {story:?}\n{run}");
                if command != "snapshot" {
                    rebuilds[usize::from(run.stderr.contains("would lose history"))] += usize::from(day > 1);
                }
            }
        }
        sandbox.ok("verify --deep");
    }
    assert!(
        rebuilds.iter().all(|count| *count >= 5),
        "rebuilds that were not, and were, refused for loss: {rebuilds:?}"
    );
}
