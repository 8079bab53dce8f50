import { withoutText } from '../../routing/describe';
import type { NodeIdentity } from '../../rpc/server-config';
import type { Entry, ResourceStatus } from '../../watchers/store/entry';
import type { Table } from '../../watchers/store/table';
import { envoy } from '../../wire/generated/client-status';
import { type Node, toStruct } from '../../wire/requests';
import { asBuffer } from '../../wire/scalars';
import { redact } from './redact';

type Config = envoy.service.status.v3.ClientConfig.$Properties;
type Resource = envoy.service.status.v3.ClientConfig.GenericXdsConfig.$Properties;

const STATUS: Record<ResourceStatus, number> = {
  REQUESTED: 1,
  DOES_NOT_EXIST: 2,
  ACKED: 3,
  NACKED: 4,
  RECEIVED_ERROR: 5,
  TIMEOUT: 6,
};

export interface StoredResource {
  readonly table: Table<unknown>;
  readonly entry: Entry<unknown>;
  /** Whether the bootstrap holds it. */
  readonly isStatic: boolean;
}

export interface ClientStatus {
  readonly node: Node;
  readonly metadata: NodeIdentity['metadata'];
  /** They are keyed by `client_scope`. A resource may be in several. */
  readonly scopes: ReadonlyMap<string, Iterable<StoredResource>>;
}

/** Encodes a ClientStatusResponse, and yields after each resource. */
export function* encodeStatus(
  clients: Iterable<ClientStatus>,
  withContents: boolean,
): Generator<void, Buffer> {
  const config: Config[] = [];
  const described = new Map<StoredResource, Resource>();
  for (const { node: identity, metadata, scopes } of clients) {
    const node = { ...identity, metadata: metadata && toStruct(withoutText(metadata) as object) };
    for (const [clientScope, resources] of scopes) {
      const genericXdsConfigs: Resource[] = [];
      for (const stored of resources) {
        const resource = described.get(stored) ?? describe(stored, withContents);
        described.set(stored, resource);
        genericXdsConfigs.push(resource);
        yield;
      }
      config.push({ node, clientScope, genericXdsConfigs });
    }
  }
  return asBuffer(envoy.service.status.v3.ClientStatusResponse.encode({ config }).finish());
}

function describe({ table, entry, isStatic }: StoredResource, withContents: boolean): Resource {
  const { typeUrl, type } = table;
  const { name, held, status, ownError } = entry;
  const rejected = status === 'NACKED' ? entry.rejected : undefined;
  // The type may be in our schema, but what the user's decoder makes of its bytes is not.
  const isUsers = type.opaque && !type.isSecret;
  const contents = (bytes: string): Buffer | undefined =>
    isUsers ? undefined : redact(typeUrl, Buffer.from(bytes, 'latin1'));
  return {
    typeUrl,
    name,
    versionInfo: held?.version,
    xdsConfig:
      held && withContents ? { type_url: typeUrl, value: contents(held.bytes) } : undefined,
    lastUpdated: held && toTimestamp(held.updatedAt),
    clientStatus: STATUS[status],
    errorState: ownError && {
      details: ownError.message,
      versionInfo: rejected?.version,
      lastUpdateAttempt: rejected && toTimestamp(rejected.at),
    },
    isStaticResource: isStatic,
  };
}

function toTimestamp(ms: number): { seconds: number; nanos: number } {
  return { seconds: Math.floor(ms / 1000), nanos: Math.floor(ms % 1000) * 1e6 };
}
