import { createFilterTable } from '../filters';
import { policies } from '../lb/policies';
import { BOOTSTRAP_FEATURES } from '../resources/bootstrap-features';
import {
  type ApiTransport,
  ConfigSource,
  INITIAL_FETCH_TIMEOUT_MS,
  type ServerRef,
} from '../resources/model/config-source';
import { RULES } from '../resources/profile';
import {
  readConfigSource,
  validateApiConfigSource,
  validateManagementServer,
} from '../resources/transports';
import { FieldError, Validation } from '../resources/validation';
import type { ServerConfig } from '../rpc/server-config';
import { messageOf } from '../util/errors';
import { nearest } from '../util/spelling';
import { fold, truncate } from '../util/text';
import * as wire from '../wire/config';
import { google } from '../wire/generated/config';
import { encodeJson, JsonError } from '../wire/json';
import type { Bootstrap } from './config';
import { type Field, UnusableField } from './field';
import { apiTypeOverride } from './grpc-bootstrap';
import { resolveServer } from './management-servers';

/** Reads the parts of an Envoy bootstrap, and keeps the paths of those that have no effect. */
export class FieldReader {
  readonly skipped: string[] = [];

  /** Skips every member of `field` but the `known`. */
  only(field: Field, ...known: string[]): Field {
    const folded = known.map(fold);
    for (const [key, value] of Object.entries(field.object())) {
      if (value === undefined || value === null || folded.includes(fold(key))) continue;
      this.skip(join(field.path, key), nearest(key, known)?.name);
    }
    return field;
  }

  skip(path: string, suggestion?: string): void {
    this.skipped.push(truncate(path, 300) + (suggestion ? ` (did you mean ${suggestion}?)` : ''));
  }

  /** The bytes that a control plane would send for `field`. Throws an UnusableField. */
  encode(typeName: string, field: Field, json: unknown = field.value): Uint8Array {
    try {
      return encodeJson(typeName, json, {
        onSkipped: (path, suggestion) => this.skip(join(field.path, path), suggestion),
      });
    } catch (error) {
      if (!(error instanceof JsonError)) throw error;
      throw new UnusableField(`${field.path}${error.path ? '.' : ': '}${error.message}`);
    }
  }
}

function join(path: string, key: string): string {
  return path ? `${path}.${key}` : key;
}

const CORE = 'envoy.config.core.v3';

/** Reads the config sources of an Envoy bootstrap, and makes sure that each can be dialled. */
export class SourceReader {
  /** The servers of `ads_config`, in order of preference. */
  readonly servers: readonly ServerConfig[] = [];
  readonly ads: ConfigSource | undefined;

  constructor(
    /** It has only its static resources so far. */
    private readonly bootstrap: Bootstrap,
    adsConfig: Field,
    private readonly fields: FieldReader,
  ) {
    if (!adsConfig.isSet) return;
    const transport = this.readApi(adsConfig);
    if (transport.kind === 'REST') {
      throw adsConfig.get('api_type').error('is REST; ADS needs GRPC or DELTA_GRPC');
    }
    this.servers = this.resolve(adsConfig, transport, apiTypeOverride() ?? transport.kind);
    this.ads = new ConfigSource({ kind: 'ads' }, 'ADS', INITIAL_FETCH_TIMEOUT_MS);
  }

  read(field: Field): ConfigSource | undefined {
    if (!field.isSet) return undefined;
    const source = this.validate(`${CORE}.ConfigSource`, field, readConfigSource) ?? this.ads;
    if (!source || (source.transport.kind === 'ads' && !this.ads)) {
      throw field.error('uses ADS, which needs dynamic_resources.ads_config');
    }
    const { transport } = source;
    if ('servers' in transport) this.resolve(field, transport, 'GRPC');
    return source;
  }

  /** The servers of `hds_config`, if it is set. */
  readHds(field: Field): ServerConfig[] | undefined {
    if (!field.isSet) return undefined;
    const transport = this.readApi(field);
    // Envoy takes either gRPC type: the service has only one variant.
    if (transport.kind === 'REST') throw field.get('api_type').error('is REST; HDS needs GRPC');
    return this.resolve(field, transport, 'GRPC');
  }

  /** A `GrpcService`, which must be set. */
  readService(field: Field): ServerConfig {
    if (!field.isSet) throw field.error('is required');
    const server = this.validate(`${CORE}.GrpcService`, field, (bytes, check) =>
      validateManagementServer(check.decode(wire.core.GrpcService, bytes), check),
    );
    return this.resolveOne(field, server, 'GRPC');
  }

  /** Returns milliseconds, if `field` is set. */
  readDuration(field: Field): number | undefined {
    if (!field.isSet) return undefined;
    return this.validate('google.protobuf.Duration', field, (bytes, check) =>
      check.duration('', check.decode(google.protobuf.Duration, bytes)),
    );
  }

  private readApi(field: Field): ApiTransport {
    return this.validate(`${CORE}.ApiConfigSource`, field, (bytes, check) =>
      validateApiConfigSource(check.decode(wire.core.ApiConfigSource, bytes), check),
    );
  }

  private validate<T>(
    typeName: string,
    field: Field,
    read: (bytes: Uint8Array, check: Validation) => T,
  ): T {
    const bytes = this.fields.encode(typeName, field);
    const check = new Validation({
      rules: RULES.envoy,
      features: BOOTSTRAP_FEATURES,
      server: undefined,
      tls: {},
      policies,
      filters: createFilterTable(),
    });
    try {
      const value = check.within(field.path, () => read(bytes, check));
      for (const path of check.skipped) this.fields.skip(path);
      return value;
    } catch (error) {
      throw error instanceof FieldError ? new UnusableField(error.message) : error;
    }
  }

  private resolve(
    field: Field,
    { servers, nodeOnFirstMessageOnly }: ApiTransport,
    apiType: ServerConfig['apiType'],
  ): ServerConfig[] {
    return servers.map(server => ({
      ...this.resolveOne(field, server, apiType),
      nodeOnFirstMessageOnly,
    }));
  }

  private resolveOne(
    field: Field,
    server: ServerRef,
    apiType: ServerConfig['apiType'],
  ): ServerConfig {
    const fault = this.bootstrap.envoy?.unreadable.find(
      ({ label, name }) => label === 'Cluster' && 'cluster' in server && name === server.cluster,
    );
    if (fault) throw new UnusableField(fault.problem);
    try {
      return resolveServer(server, apiType, this.bootstrap, BOOTSTRAP_FEATURES);
    } catch (error) {
      throw field.error(`has an unusable server: ${messageOf(error)}`);
    }
  }
}
