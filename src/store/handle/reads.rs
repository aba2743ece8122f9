//! The handle's methods that get and list items.

use std::{slice, sync::Arc, time::Duration};

use super::store::Store;
use crate::{
    model::{Address, Body, Damage, Error, Header, Item, ItemKey, Name, PartitionKey, RequestUnits, Result, limits},
    store::{
        ticket::Ticket,
        view::{Scope, ShardView, View},
    },
};

/// A page ends after passing over this many expired items, so that a purge backlog cannot make it slow.
const MOST_PASSED_OVER: usize = 10_000;

pub struct ItemPage {
    pub items: Vec<Item>,
    pub damage: Damage,
    /// Where the next page begins, unless this is the last.
    pub resume_after: Option<ItemKey>,
    pub charge: RequestUnits,
    /// If the budget has cut it short: how long until that can pay for another.
    pub refill_time: Duration,
}

pub struct Found {
    /// The live items among the first `read_count` keys.
    pub items: Vec<Item>,
    pub read_count: usize,
    pub charge: RequestUnits,
}

impl Store {
    pub async fn get(&self, name: &Name, address: &Address) -> Result<(Item, RequestUnits)> {
        let scope = Scope::Item(address.key().clone());
        // Most gets are of a small, live item in a cache, and take less time than handing them to a thread.
        if let Some(view) = self.inner.reader.cached_view(name, &scope)? {
            match get(&view, address, &self.ticket) {
                Ok(Some(found)) => return Ok(found),
                Err(error) if !error.is_slow_path() => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        let (address, ticket) = (address.clone(), self.ticket.clone());
        self.read_exactly(name, scope, move |view| get(&view, &address, &ticket)).await
    }

    /// Reads at least the first key, and as many more as fit in a reply and in the budget.
    pub async fn get_many(&self, name: &Name, addresses: Arc<[Address]>) -> Result<Found> {
        let ticket = self.ticket.clone();
        self.read_exactly(name, Scope::All, move |view| get_many(&view, &addresses, &ticket)).await
    }

    pub async fn list(
        &self,
        name: &Name,
        partition: Option<PartitionKey>,
        after: Option<ItemKey>,
        page_size: usize,
    ) -> Result<ItemPage> {
        let ticket = self.ticket.clone();
        self.read_exactly(name, Scope::of(partition.as_ref()), move |view| {
            let prefix = view.prefix(partition.as_ref())?;
            (!view.needs_barrier()).then(|| page(&view, &prefix, after.clone(), page_size, &ticket)).transpose()
        })
        .await
    }
}

/// `None` if it needs a barrier. It is charged last, so that it can be run again.
fn get(view: &View, address: &Address, ticket: &Ticket) -> Result<Option<(Item, RequestUnits)>> {
    let (snapshot, part @ ShardView { shard, .. }) = (&view.snapshot, view.first());
    shard.settings.schema.check_address(address)?;
    let header = snapshot.headers(shard, slice::from_ref(address.key()))?.pop().flatten();
    if header.as_ref().is_some_and(|header| part.needs_barrier_for(header)) {
        return Ok(None);
    }
    let Some(header) = header.filter(|header| part.is_live(header)) else {
        return part.spend(RequestUnits::LOOKUP).and(Err(Error::item_not_found()));
    };
    if !shard.settings.throughput.is_serverless() {
        // A get that will be throttled must not read a large body first.
        part.spend(RequestUnits(0.0))?;
    }
    ticket.reserve_reply(header.reply_bytes())?;
    let body = snapshot.bodies(shard, slice::from_ref(&header))?.pop().flatten();
    let body = body.ok_or_else(|| Error::item_damaged(header.key.id()))?;
    let charge = RequestUnits::read(header.bytes);
    part.spend(charge)?;
    Ok(Some((shard.settings.item(header, body), charge)))
}

/// `None` if it needs a barrier.
fn get_many(view: &View, addresses: &[Address], ticket: &Ticket) -> Result<Option<Found>> {
    let schema = &view.settings().schema;
    addresses.iter().try_for_each(|address| schema.check_address(address))?;
    let keys =
        addresses.iter().map(|address| (usize::from(schema.shard_of(address.key().as_bytes())), address.key().clone()));
    let (numbers, keys): (Vec<usize>, Vec<ItemKey>) = keys.unzip();
    view.read_ahead(numbers.iter().copied().zip(&keys), true);
    let headers = by_shard(view, &numbers, &keys, |part, keys| view.snapshot.headers(&part.shard, keys))?;
    let is_in_doubt = |(number, header): (&usize, &Option<Header>)| {
        header.as_ref().is_some_and(|header| view.parts[*number].needs_barrier_for(header))
    };
    if numbers.iter().zip(&headers).any(is_in_doubt) {
        return Ok(None);
    }

    // The keys that are left unread go back in the reply.
    let mut bytes: usize = addresses.iter().map(|address| 2 * address.key().as_bytes().len() + 32).sum();
    let mut chosen = (Vec::with_capacity(keys.len()), Vec::with_capacity(keys.len()));
    let (mut read_count, mut charge) = (0, RequestUnits(0.0));
    for (number, header) in numbers.into_iter().zip(headers) {
        let (part, header) = (&view.parts[number], header.filter(|header| view.parts[number].is_live(header)));
        bytes += header.as_ref().map_or(0, Header::reply_bytes);
        if bytes > limits::REPLY_BYTES && read_count > 0 {
            break;
        }
        let cost = header.as_ref().map_or(RequestUnits::LOOKUP, |header| RequestUnits::read(header.bytes));
        match ticket.reserve_reply(bytes).and_then(|()| part.spend(cost)) {
            Ok(()) => (read_count, charge) = (read_count + 1, charge + cost),
            Err(refusal) if read_count == 0 => return Err(refusal),
            Err(_) => break,
        }
        chosen.extend(header.map(|header| (number, header)));
    }
    let items = items(view, &chosen.0, chosen.1, |damaged| Err(Error::item_damaged(damaged.header.key.id())))?;
    Ok(Some(Found { items, read_count, charge }))
}

fn page(view: &View, prefix: &[u8], mut after: Option<ItemKey>, size: usize, ticket: &Ticket) -> Result<ItemPage> {
    let (mut numbers, mut headers, mut bytes, mut charge, mut passed_over) =
        (Vec::new(), Vec::new(), 0, RequestUnits(0.0), 0);
    let mut refill_time = Duration::ZERO;
    let resume_after = 'page: loop {
        // One more than is needed, to tell whether the page is the last.
        let chunk = view.scan(prefix, after.as_ref(), size - headers.len() + 1 + passed_over)?;
        passed_over += chunk.scanned - chunk.live.len();
        for header in chunk.live {
            bytes += header.reply_bytes();
            if headers.len() == size || bytes > limits::REPLY_BYTES {
                break 'page after;
            }
            let cost = RequestUnits::read(header.bytes);
            match ticket.reserve_reply(bytes).and_then(|()| view.parts[chunk.part].spend(cost)) {
                Ok(()) => charge += cost,
                Err(refusal) if headers.is_empty() => return Err(refusal),
                Err(_) => {
                    let ShardView { local, now, .. } = &view.parts[chunk.part];
                    refill_time = local.wait_for_page(size, *now);
                    break 'page after;
                }
            }
            after = Some(header.key.clone());
            numbers.push(chunk.part);
            headers.push(header);
        }
        after = chunk.resume_after;
        if after.is_none() || passed_over >= MOST_PASSED_OVER {
            break after;
        }
    };
    if headers.is_empty() {
        charge = RequestUnits::LOOKUP;
        view.first().spend(charge)?;
    }
    let mut damage = Damage::default();
    let items = items(view, &numbers, headers, |damaged| {
        damage.add(damaged);
        Ok(())
    })?;
    Ok(ItemPage { items, damage, resume_after, charge, refill_time })
}

/// Reads the bodies of headers, each of which is from the part of the view that `parts` gives for it.
fn items(
    view: &View,
    parts: &[usize],
    headers: Vec<Header>,
    mut damaged: impl FnMut(Item) -> Result<()>,
) -> Result<Vec<Item>> {
    let bodies = by_shard(view, parts, &headers, |part, headers| view.snapshot.bodies(&part.shard, headers))?;
    let mut items = Vec::with_capacity(headers.len());
    for ((part, header), body) in parts.iter().zip(headers).zip(bodies) {
        let settings = &view.parts[*part].shard.settings;
        match body {
            Some(body) => items.push(settings.item(header, body)),
            None => damaged(settings.item(header, Body::default()))?,
        }
    }
    Ok(items)
}

/// Asks each part of the view once, about those of `asked` that `parts` gives to it, and puts the answers in order.
fn by_shard<A: Clone, T>(
    view: &View,
    parts: &[usize],
    asked: &[A],
    ask: impl Fn(&ShardView, &[A]) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    if let ([only], [_, ..]) = (&view.parts[..], asked) {
        return ask(only, asked);
    }
    let mut shares: Vec<Vec<A>> = view.parts.iter().map(|_| Vec::new()).collect();
    parts.iter().zip(asked).for_each(|(part, one)| shares[*part].push(one.clone()));
    let answer = |(part, share): (&ShardView, &Vec<A>)| {
        Ok(if share.is_empty() { Vec::new() } else { ask(part, share)? }.into_iter())
    };
    let mut answers = view.parts.iter().zip(&shares).map(answer).collect::<Result<Vec<_>>>()?;
    Ok(parts.iter().filter_map(|part| answers[*part].next()).collect())
}
