//! The real engine on the fake file system, for the simulation of the whole store.

use rand::SeedableRng;

use super::{
    fake::{Calls, Fault},
    *,
};

/// Its seed decides when it flushes, compacts, collects and erases, and where in that work the power fails.
pub struct CrashingEngine {
    store: Store,
    random: SmallRng,
}

impl CrashingEngine {
    pub fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let mib = [256, KIB, 4 * KIB][random.random_range(0..3)];
        Self { store: Store::open(Fake::new(seed), ManualClock::default(), mib), random }
    }

    pub fn view(&self) -> Arc<dyn View> {
        self.store.view()
    }

    pub fn commit(&mut self, writes: Vec<Write>) {
        self.store.write(writes);
        if self.random.random_bool(0.05) {
            self.store.clock.advance(ERASE_WITHIN / 10);
            self.store.set_live_bytes(self.random.random_range(0..self.store.disk_bytes()));
            self.store.tend().unwrap();
            run_due_jobs(&self.store);
        }
    }

    /// Cuts the power in the middle of an erasure, which has every kind of background work in it.
    pub fn after_power_cut(mut self) -> Self {
        self.store.fake.machine().planned = Some((Fault::Stop, Calls::All, self.random.random_range(0..80)));
        let _ = erase(&self.store);
        Self { store: self.store.after_power_cut(), ..self }
    }
}
