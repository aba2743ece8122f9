//! Lets blocking code use a second thread for a moment.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    iter,
    ops::{
        ControlFlow::{self, Continue},
        Range,
    },
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::Semaphore;

/// `None` if there is no second core, or no thread can be started.
static HELPERS: LazyLock<Option<Helpers>> = LazyLock::new(|| {
    let count = Some(thread::available_parallelism().ok()?.get() - 1).filter(|count| *count > 0)?;
    let pool = ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "lapsedb-helper".to_owned()).build();
    Some(Helpers { pool: pool.ok()?, free: Semaphore::new(count) })
});

struct Helpers {
    pool: ThreadPool,
    free: Semaphore,
}

/// Cuts `0..count` into parts, has any free thread do the `work` of each, and gives the results to `consume` in order,
/// until that breaks. A part should take longer than waking a thread does, which is tens of microseconds.
///
/// Whenever the next result is not ready, the caller works on a part itself. A helper is called only if one is free,
/// so work never queues behind another caller's, which may be waiting for a disk.
pub fn in_order<U: Send, B>(
    count: usize,
    part_length: usize,
    work: impl Fn(Range<usize>) -> U + Sync,
    mut consume: impl FnMut(U) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let wanted = (count / part_length.max(1)).saturating_sub(1);
    // A helper calls no others. While it waited for them it would run another caller's work, under its own locks.
    let helpers = (wanted > 0)
        .then(|| HELPERS.as_ref())
        .flatten()
        .filter(|helpers| helpers.pool.current_thread_index().is_none());
    let Some(Helpers { pool, free }) = helpers else { return consume(work(0..count)) };
    let (part_count, taken_count) = (count.div_ceil(part_length), AtomicUsize::new(0));
    let do_next = || {
        let number = Some(taken_count.fetch_add(1, Relaxed)).filter(|number| *number < part_count)?;
        Some((number, work(number * part_length..count.min((number + 1) * part_length))))
    };
    pool.in_place_scope(|scope| {
        let (sender, results) = mpsc::channel();
        for (permit, sender) in (0..wanted).map_while(|_| free.try_acquire().ok()).zip(iter::repeat(sender)) {
            // It stops early once the caller has dropped `results`.
            scope.spawn(move |_| drop((iter::from_fn(do_next).try_for_each(|result| sender.send(result)), permit)));
        }
        let mut ready = BTreeMap::new();
        for number in 0..part_count {
            while !ready.contains_key(&number) {
                // Only a helper that has panicked leaves a part undone, and the scope passes its panic on.
                let Some(result) = results.try_recv().ok().or_else(do_next).or_else(|| results.recv().ok()) else {
                    return Continue(());
                };
                ready.extend([result]);
            }
            ready.remove(&number).map_or(Continue(()), &mut consume)?;
        }
        Continue(())
    })
}

/// Gives `work` the inputs in parts, as [`in_order`] does, and joins its outputs.
pub fn map_parts<T: Sync, U: Send>(inputs: &[T], part_length: usize, work: impl Fn(&[T]) -> Vec<U> + Sync) -> Vec<U> {
    let mut joined = Vec::with_capacity(inputs.len());
    let Continue::<Infallible>(()) = in_order(
        inputs.len(),
        part_length,
        |part| work(&inputs[part]),
        |outputs| {
            joined.extend(outputs);
            Continue(())
        },
    );
    joined
}

/// Runs `work` here while another thread does the waiting. If none can be started, it only waits.
pub fn beside<T: Send>(wait: impl Fn() -> T + Sync, work: impl FnOnce()) -> T {
    thread::scope(|scope| match thread::Builder::new().name("lapsedb-wait".to_owned()).spawn_scoped(scope, &wait) {
        Ok(waiting) => {
            work();
            waiting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        }
        Err(_) => wait(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_keep_the_order_of_the_inputs() {
        for length in [0, 1, 13, 14, 15, 10_000] {
            let inputs: Vec<u32> = (0..length).collect();
            assert_eq!(map_parts(&inputs, 7, <[u32]>::to_vec), inputs);
        }
    }

    #[test]
    fn nothing_is_consumed_after_a_break() {
        let mut seen = Vec::new();
        let flow = in_order(1000, 10, Vec::from_iter, |part| {
            part.into_iter().try_for_each(|number| {
                seen.push(number);
                if number == 555 { ControlFlow::Break(()) } else { Continue(()) }
            })
        });
        assert!(flow.is_break() && seen.into_iter().eq(0..=555));
    }
}
