//! Seeds and random text for tests. `LAKESNAP_SEEDS` multiplies the number of seeds, for a soak.

use fastrand::Rng;

/// Characters that parsers slip on: several bytes long, invisible, or special to a regular expression.
const AWKWARD: [char; 10] = ['é', '€', '𝟚', '\u{a0}', '\0', '\n', '\\', '(', '|', '%'];

pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * std::env::var("LAKESNAP_SEEDS").map_or(1, |times| times.parse().unwrap())
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// From one to `most` of the space-separated `pieces`, joined.
pub fn jumble(rng: &mut Rng, pieces: &str, most: usize) -> String {
    let pieces: Vec<_> = pieces.split_whitespace().collect();
    (0..rng.usize(1..=most)).map(|_| pick(rng, &pieces)).collect()
}

/// `text` with up to three slips: a character dropped, added or replaced, or the end cut off.
pub fn garble(rng: &mut Rng, text: &str) -> String {
    let mut chars: Vec<_> = text.chars().collect();
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(..=chars.len());
        let (dropped, added) = pick(rng, &[(1, 0), (0, 1), (1, 1), (1, 1), (chars.len(), 0)]);
        let choices = [pick(rng, &AWKWARD), rng.digit(10), rng.char(' '..='~')];
        let end = chars.len().min(at + dropped);
        chars.splice(at..end, std::iter::repeat_n(pick(rng, &choices), added));
    }
    chars.into_iter().collect()
}
