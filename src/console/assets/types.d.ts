// The API's messages as the bridge writes them, for `tsc`. 64-bit integers, times and durations are strings.

/** `{}` stands for a property that the item lacks. */
type KeyValue = string | number | boolean | null | Record<string, never>;
type PartitionKey = KeyValue | KeyValue[];
type Address = { id: string; partitionKey?: PartitionKey };
type SubscriptionAddress = { container: string; subscription: string };
type Child = Node | string | false | null | undefined;

interface Container {
  name: string;
  partitionKeyPaths: string[];
  expireAtPath: string;
  shardCount: number;
  defaultTimeToLive?: number;
  requestUnitsPerSecond: number;
  keyOnlyEvents: boolean;
  changeFeed: string;
  eventRetention: string;
  etag: string;
}

interface Stats {
  container: Container;
  liveItemCount: string;
  pendingPurgeCount: string;
  itemBytes: string;
  purgeLag: string;
  userRequestUnits: number;
  purgeRequestUnits: number;
  expirationCount: string;
  retainedExpirationCount: string;
  readTime: string;
}

interface Item {
  id: string;
  partitionKey: PartitionKey;
  json: string;
  etag: string;
  updateTime: string;
  expireTime?: string;
  countdownStartTime?: string;
  deadlineSource: string;
}

interface FeedEntry {
  shard: number;
  cursor: string;
  item: Item;
  recordTime: string;
  damaged: boolean;
}

interface Expiration extends FeedEntry {
  sequence: string;
}

interface Change extends FeedEntry {
  number: string;
  cause: string;
}

interface Forecast {
  startTime: string;
  bucketWidth: string;
  bucketCounts: string[];
  immediateCount: string;
  truncateTime?: string;
}

interface Subscription {
  name: string;
  backlogCount: string;
  deliveredCount: string;
  droppedCount: string;
  deadLetterCount: string;
  oldestEventAge?: string;
  maxBacklogAge?: string;
  maxAttempts?: number;
  filter: string;
  pushEndpoint: string;
}

interface Index {
  name: string;
  paths: string[];
  unique: boolean;
  state: string;
  failure: string;
}

interface Held {
  expiration: Expiration;
  attemptCount: number;
  reason: string;
  returnTime?: string;
  deadLetterTime?: string;
}

interface Replies {
  "AdminService/CreateDatabase": object;
  "AdminService/ListDatabases": { databases: { name: string }[]; nextPageToken: string };
  "AdminService/DeleteDatabase": object;
  "AdminService/CreateContainer": { container: Container };
  "AdminService/GetContainer": { container: Container };
  "AdminService/ListContainers": { containers: Container[]; nextPageToken: string };
  "AdminService/UpdateContainer": { container: Container };
  "AdminService/DeleteContainer": object;
  "AdminService/SetDefaultTimeToLive": { container: Container; expiringItemCount?: string };
  "AdminService/ResetDefaultTimeToLive": { container: Container; expiringItemCount?: string };
  "AdminService/RemoveDefaultTimeToLive": { container: Container; expiringItemCount?: undefined };
  "AdminService/GetContainerStats": Stats;
  "AdminService/ForecastExpirations": Forecast;
  "AdminService/CreateSubscription": object;
  "AdminService/ListSubscriptions": { subscriptions: Subscription[] };
  "AdminService/GetSubscription": { subscription: Subscription };
  "AdminService/UpdateSubscription": object;
  "AdminService/SeekSubscription": object;
  "AdminService/RedriveDeadLetters": { count: string };
  "AdminService/DeleteSubscription": object;
  "AdminService/CreateIndex": object;
  "AdminService/ListIndexes": { indexes: Index[] };
  "AdminService/DeleteIndex": object;
  "ExpirationService/PeekExpirations": { expirations: Held[]; nextPageToken: string };
  "ItemService/CreateItem": { item: Item; requestCharge: number };
  "ItemService/GetItem": { item: Item };
  "ItemService/ReplaceItem": { item: Item; requestCharge: number };
  "ItemService/TouchItem": { item: Item };
  "ItemService/GetItems": { items: Item[]; unreadKeys: Address[]; requestCharge: number };
  "ItemService/ExecuteBatch": { results: { item: Item }[]; requestCharge: number };
  "ItemService/DeleteItem": object;
  "ItemService/ListItems": { items: Item[]; nextPageToken: string; requestCharge: number };
  "ItemService/QueryItems": { rows: string[]; plan: string; nextPageToken: string; requestCharge: number };
}

/** What an editor starts from. */
interface Draft {
  /** Absent for a new item. */
  base?: Item;
  /** In place of the item's own. */
  text?: string;
}

/** An item on the screen. */
interface ShownItem {
  item(): Item | undefined;
  /** Whether its countdown has ended, and the server has yet to confirm that it is gone. */
  isDue(): boolean;
  /** Takes in a later version, or that there is none. */
  set(latest: Item | undefined): void;
}

/** What a container's tabs share. */
interface Opened {
  name: string;
  /** Absent where the control plane is out of reach. */
  stats?: Stats;
  /** Why `stats` could last not be read. */
  failure?: import("./api.js").Failure;
  /** Takes in settings that were just saved. */
  adopt(container: Container): void;
  /** Reads `stats` again. */
  refresh(): Promise<void>;
  expirations: import("./feed.js").Feed<Expiration>;
  changes: import("./feed.js").Feed<Change>;
}
