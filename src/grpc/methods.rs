//! Every method. The service decides who may call each one.

use std::{collections::HashMap, sync::LazyLock};

use prost_reflect::{MessageDescriptor, MethodDescriptor};

use super::{
    admin, databases,
    decode::DESCRIPTORS,
    expirations, feed,
    handler::{Answer, Handler, Requests, bidirectional, streaming, unary},
    health, indexes, items, subscriptions,
};
use crate::{
    model::{Error, Reason, Result},
    service::Call,
};

/// What an address serves. Health and reflection are on every one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planes {
    Both,
    Data,
    Control,
}

pub struct Method {
    pub name: &'static str,
    pub descriptor: MethodDescriptor,
    input: MessageDescriptor,
    /// `Both` for health, which needs no token.
    plane: Planes,
    handler: Handler,
}

fn table() -> Vec<(&'static str, Handler)> {
    vec![
        ("lapsedb.v1.ItemService.CreateItem", unary(items::create_item)),
        ("lapsedb.v1.ItemService.GetItem", unary(items::get_item)),
        ("lapsedb.v1.ItemService.GetItems", unary(items::get_items)),
        ("lapsedb.v1.ItemService.ReplaceItem", unary(items::replace_item)),
        ("lapsedb.v1.ItemService.UpsertItem", unary(items::upsert_item)),
        ("lapsedb.v1.ItemService.DeleteItem", unary(items::delete_item)),
        ("lapsedb.v1.ItemService.DeleteItems", unary(items::delete_items)),
        ("lapsedb.v1.ItemService.ListItems", unary(items::list_items)),
        ("lapsedb.v1.ItemService.TouchItem", unary(items::touch_item)),
        ("lapsedb.v1.ItemService.PatchItem", unary(items::patch_item)),
        ("lapsedb.v1.ItemService.ExecuteBatch", unary(items::execute_batch)),
        ("lapsedb.v1.ItemService.BulkWrite", bidirectional(items::bulk_write)),
        ("lapsedb.v1.ItemService.QueryItems", unary(items::query_items)),
        ("lapsedb.v1.ExpirationService.WatchExpirations", streaming(expirations::watch_expirations)),
        ("lapsedb.v1.ExpirationService.PullExpirations", unary(expirations::pull_expirations)),
        ("lapsedb.v1.ExpirationService.AcknowledgeExpirations", unary(expirations::acknowledge_expirations)),
        ("lapsedb.v1.ExpirationService.ModifyLeases", unary(expirations::modify_leases)),
        ("lapsedb.v1.ExpirationService.PeekExpirations", unary(expirations::peek_expirations)),
        ("lapsedb.v1.ChangeFeedService.WatchChanges", streaming(feed::watch_changes)),
        ("lapsedb.v1.AdminService.CreateContainer", unary(admin::create_container)),
        ("lapsedb.v1.AdminService.GetContainer", unary(admin::get_container)),
        ("lapsedb.v1.AdminService.ListContainers", unary(admin::list_containers)),
        ("lapsedb.v1.AdminService.UpdateContainer", unary(admin::update_container)),
        ("lapsedb.v1.AdminService.DeleteContainer", unary(admin::delete_container)),
        ("lapsedb.v1.AdminService.SetDefaultTimeToLive", unary(admin::set_default_time_to_live)),
        ("lapsedb.v1.AdminService.ResetDefaultTimeToLive", unary(admin::reset_default_time_to_live)),
        ("lapsedb.v1.AdminService.RemoveDefaultTimeToLive", unary(admin::remove_default_time_to_live)),
        ("lapsedb.v1.AdminService.GetContainerStats", unary(admin::get_container_stats)),
        ("lapsedb.v1.AdminService.ForecastExpirations", unary(admin::forecast_expirations)),
        ("lapsedb.v1.AdminService.CreateSubscription", unary(subscriptions::create)),
        ("lapsedb.v1.AdminService.GetSubscription", unary(subscriptions::get)),
        ("lapsedb.v1.AdminService.ListSubscriptions", unary(subscriptions::list)),
        ("lapsedb.v1.AdminService.DeleteSubscription", unary(subscriptions::delete)),
        ("lapsedb.v1.AdminService.UpdateSubscription", unary(subscriptions::update)),
        ("lapsedb.v1.AdminService.SeekSubscription", unary(subscriptions::seek)),
        ("lapsedb.v1.AdminService.RedriveDeadLetters", unary(subscriptions::redrive)),
        ("lapsedb.v1.AdminService.CreateIndex", unary(indexes::create)),
        ("lapsedb.v1.AdminService.GetIndex", unary(indexes::get)),
        ("lapsedb.v1.AdminService.ListIndexes", unary(indexes::list)),
        ("lapsedb.v1.AdminService.DeleteIndex", unary(indexes::delete)),
        ("lapsedb.v1.AdminService.CreateDatabase", unary(databases::create)),
        ("lapsedb.v1.AdminService.ListDatabases", unary(databases::list)),
        ("lapsedb.v1.AdminService.DeleteDatabase", unary(databases::delete)),
        ("lapsedb.v1.AdminService.Backup", streaming(admin::backup)),
        ("lapsedb.v1.TestClockService.AdvanceTime", unary(admin::advance_time)),
        ("grpc.health.v1.Health.Check", unary(health::check)),
        ("grpc.health.v1.Health.List", unary(health::list)),
        ("grpc.health.v1.Health.Watch", streaming(health::watch)),
    ]
}

static BY_PATH: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let method = |(full_name, handler): (&'static str, Handler)| {
        let (service, name) = full_name.rsplit_once('.')?;
        let descriptor = DESCRIPTORS.get_service_by_name(service)?.methods().find(|method| method.name() == name)?;
        let plane = match service {
            "grpc.health.v1.Health" => Planes::Both,
            "lapsedb.v1.ItemService" | "lapsedb.v1.ExpirationService" | "lapsedb.v1.ChangeFeedService" => Planes::Data,
            _ => Planes::Control,
        };
        Some((format!("/{service}/{name}"), Method { name, input: descriptor.input(), descriptor, plane, handler }))
    };
    table().into_iter().filter_map(method).collect()
});

impl Method {
    /// The method at a path such as `/lapsedb.v1.ItemService/GetItem`, on an address that serves `planes`.
    pub fn find(path: &str, planes: Planes) -> Result<&'static Self> {
        let unknown = || Error::new(Reason::UnknownMethod, "there is no such method; reflection lists them");
        let method = BY_PATH.get(path).ok_or_else(unknown)?;
        if ![Planes::Both, method.plane].contains(&planes) && !method.is_open() {
            let message =
                "this address does not serve that plane: the control plane is on --admin-listen, the rest on --listen";
            return Err(Error::new(Reason::WrongPlane, message));
        }
        Ok(method)
    }

    /// Whether it needs no token.
    pub fn is_open(&self) -> bool {
        self.plane == Planes::Both
    }

    pub fn answer(&'static self, call: Call, requests: Requests) -> Answer {
        (self.handler)(call, requests, &self.input)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_every_method_of_the_protos_and_no_other() {
        let services = DESCRIPTORS.services();
        let paths = services.flat_map(|service| {
            service.methods().map(|method| format!("/{}/{}", service.full_name(), method.name())).collect::<Vec<_>>()
        });
        let found: Vec<_> = paths.map(|path| Method::find(&path, Planes::Both).expect(&path)).collect();
        assert_eq!(found.len(), table().len());
    }
}
