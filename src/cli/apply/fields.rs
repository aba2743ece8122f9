//! The API's messages field by field, so that no setting has to be named.

use anyhow::{Context, Result};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::Value;

use crate::grpc::DESCRIPTORS;

/// A setting's values, in protobuf's JSON. Null is unset.
pub struct Change {
    pub field: String,
    pub from: Value,
    pub to: Value,
}

pub fn descriptor(name: &str) -> Result<MessageDescriptor> {
    DESCRIPTORS.get_message_by_name(&format!("lapsedb.v1.{name}")).with_context(|| format!("the API has no {name}"))
}

fn dynamic(name: &str, message: &impl Message) -> Result<DynamicMessage> {
    Ok(DynamicMessage::decode(descriptor(name)?, &message.encode_to_vec()[..])?)
}

/// The settings in which two messages of a `kind`, such as `Container`, differ. A setting is a field that the
/// request to create one has too, which leaves out figures and etags.
pub fn changes<M: Message>(kind: &str, from: &M, to: &M) -> Result<Vec<Change>> {
    let json = |message| -> Result<Value> {
        let options = SerializeOptions::new().use_proto_field_name(true);
        Ok(dynamic(kind, message)?.serialize_with_options(serde_json::value::Serializer, &options)?)
    };
    let (from, to, request) = (json(from)?, json(to)?, descriptor(&format!("Create{kind}Request"))?);
    let names = request.fields().map(|field| field.name().to_owned());
    let changed = names.filter(|name| name != "container" && from[name] != to[name]);
    Ok(changed.map(|field| Change { from: from[&field].clone(), to: to[&field].clone(), field }).collect())
}

/// Parts `changes` into those that the request to update a `kind` can make, and the rest.
pub fn updatable(kind: &str, changes: Vec<Change>) -> Result<(Vec<Change>, Vec<Change>)> {
    let request = descriptor(&format!("Update{kind}Request"))?;
    Ok(changes.into_iter().partition(|change| request.get_field_by_name(&change.field).is_some()))
}

/// Sets the changed fields of an update's `request` to what is `wanted`. One that is unset there is sent as zero,
/// which takes it away.
pub fn update<R: Message + Default>(kind: &str, request: R, wanted: &impl Message, changes: &[Change]) -> Result<R> {
    let (mut request, wanted) = (dynamic(&format!("Update{kind}Request"), &request)?, dynamic(kind, wanted)?);
    for Change { field, .. } in changes {
        let value = wanted.get_field_by_name(field).with_context(|| format!("a {kind} has no {field}"))?;
        request.try_set_field_by_name(field, value.into_owned())?;
    }
    Ok(request.transcode_to()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise `apply` would not notice that a file changes it.
    #[test]
    fn every_setting_can_be_read_back_unless_it_is_known_to_count_only_at_creation() {
        for (kind, unread) in [
            ("Container", &["container"][..]),
            ("Index", &["index"]),
            ("Subscription", &["subscription", "from_oldest", "start_time", "push_secret"]),
        ] {
            let (shown, request) = (descriptor(kind).unwrap(), descriptor(&format!("Create{kind}Request")).unwrap());
            let hidden: Vec<_> =
                request.fields().filter(|field| shown.get_field_by_name(field.name()).is_none()).collect();
            assert_eq!(hidden.iter().map(|field| field.name()).collect::<Vec<_>>(), unread);
        }
    }
}
