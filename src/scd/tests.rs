use super::*;

const NOW: Micros = 100 * DAY;
const TIMESTAMP: Policy = Policy {
    has_early_starts: false,
    compares_values: false,
    hard_deletes: HardDeletes::Invalidate,
    is_log: false,
    has_cut_times: false,
    zone: chrono_tz::UTC,
};

fn row(updated_at: Micros, fingerprint: u64) -> Observation {
    Observation::Row { updated_at: Some(updated_at), fingerprint, rounded_fingerprint: None }
}

#[test]
fn a_returning_key_never_starts_before_it_ended() {
    let ended = Head::Ended { end: 50 };
    assert_eq!(TIMESTAMP.step(ended, row(50, 0), NOW).1, Edit::Open { updated_at: 50, start: 50 });
    assert_eq!(TIMESTAMP.step(ended, row(49, 0), NOW).1, Edit::Open { updated_at: 49, start: NOW });
    let ended_later = Head::Ended { end: NOW + 5 };
    assert_eq!(TIMESTAMP.step(ended_later, row(49, 0), NOW).1, Edit::Open { updated_at: 49, start: NOW + 5 });
}

#[test]
fn two_days_ahead_is_believed_and_more_is_not() {
    let edge = NOW + CLOCK_TOLERANCE;
    assert_eq!(TIMESTAMP.step(Head::None, row(edge, 0), NOW).1, Edit::Open { updated_at: edge, start: edge });
    let (head, edit) = TIMESTAMP.step(Head::None, row(edge + 1, 0), NOW);
    assert_eq!(edit, Edit::Open { updated_at: edge + 1, start: NOW });
    assert_eq!(TIMESTAMP.step(head, row(7, 0), NOW + DAY).1, Edit::Open { updated_at: 7, start: NOW + DAY });
}

struct Event(Observation);

impl change_log::LogEvent for Event {
    fn observation(&self) -> Observation {
        self.0
    }

    fn sequence(&self) -> &[u8] {
        &[]
    }

    fn file_date(&self) -> Option<Micros> {
        None
    }

    fn kind(&self) -> change_log::EventKind {
        change_log::EventKind::Change
    }
}

#[test]
fn a_delete_that_did_nothing_still_outranks_an_older_row() {
    let order = change_log::LogOrder { by_sequence: false, loaded_until: Micros::MIN };
    let mut fold = change_log::LogFold::new(Policy { is_log: true, ..TIMESTAMP }, order, NOW, Micros::MIN);
    let mut hidden = None;
    let mut edits = Vec::new();
    for seen in [Observation::Delete { updated_at: Some(9) }, row(8, 1), row(9, 1)] {
        let key =
            change_log::KeyState { head: Head::None, sequence: &[], hidden, hidden_sequence: None, erased_until: None };
        hidden = fold.apply(key, &[Event(seen)], |applied| edits.push(applied.edit)).event.or(hidden);
    }
    assert_eq!(edits, [Edit::Nothing, Edit::Stale, Edit::Open { updated_at: 9, start: 9 }]);
}

#[test]
fn a_row_with_its_keys_change_token_changes_nothing() {
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut skipped = 0;
    for _ in 0..2000 {
        let policy = Policy { compares_values: rng.bool(), has_cut_times: rng.u8(..4) == 0, ..TIMESTAMP };
        let mut head = Head::None;
        let mut known = change_token::DELETED;
        for day in 0..8 {
            let time = [0, 400, 1000, NOW, NOW + 900 * DAY][rng.usize(..5)];
            let fingerprint = rng.u64(..3);
            let seen = policy.change_tokens(1, Some(&[time]), &[fingerprint])[0];
            let (next, edit) = policy.step(head, row(time, fingerprint), NOW + day);
            if seen == known {
                assert_eq!(edit, Edit::Nothing, "{policy:?} at {head:?}");
                skipped += 1;
            } else {
                known = if head == Head::None { seen } else { policy.token_after(known, seen) };
            }
            head = next;
        }
    }
    assert!(skipped > 1000);
}
