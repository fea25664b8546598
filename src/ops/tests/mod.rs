//! The writing commands, run in this process on a store in memory, against a model and against faults.
//!
//! Every test prints its seed when it fails. `LAKESNAP_SEEDS` multiplies the number of seeds, for a soak.

mod damage;
mod faults;
mod faulty_store;
mod histories;
mod model;
mod requests;
mod world;

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * std::env::var("LAKESNAP_SEEDS").map_or(1, |times| times.parse().unwrap())
}
