//! The gRPC front: bytes to typed calls of the service, and back.
//!
//! The [`transport`] finds a call in the table of [`methods`], and moves its messages over the
//! [`wire`]. [`items`], [`expirations`], [`admin`] and [`health`] convert between those messages and
//! the service's types. The console's JSON API is the same messages, so it uses the table too.

mod admin;
mod convert;
mod databases;
mod decode;
mod expirations;
mod feed;
mod handler;
mod health;
mod indexes;
mod items;
mod methods;
mod operation;
mod status;
mod subscriptions;
mod transport;
mod wire;

pub use self::{
    decode::{DESCRIPTORS, MOST_ELEMENTS},
    handler::Requests,
    methods::{Method, Planes},
    transport::Grpc,
    wire::PREFIX_BYTES,
};
