import { policies } from '../../lb/policies';
import { readConfigSource } from '../../resources/config-source';
import {
  type ApiTransport,
  ConfigSource,
  INITIAL_FETCH_TIMEOUT_MS,
} from '../../resources/model/config-source';
import { validateApiConfigSource } from '../../resources/transports';
import { FieldError, Validation } from '../../resources/validation';
import { createFilterTable } from '../../routing/filters';
import type { ServerConfig } from '../../sources/server-config';
import { messageOf } from '../../util/errors';
import * as wire from '../../wire/config';
import { BOOTSTRAP_FEATURES } from '../config-sources';
import { resolveServer } from '../management';
import { type Reading, Unreadable } from './envoy-fields';
import type { Field } from './field';
import type { Bootstrap } from './grpc-bootstrap';
import { apiTypeOverride } from './servers';

/** Reads the config sources of an Envoy bootstrap, and makes sure that each can be dialled. */
export class SourceReader {
  /** Those of `ads_config`, in order of preference. */
  readonly servers: readonly ServerConfig[] = [];
  readonly ads: ConfigSource | undefined;

  constructor(
    /** So far, it has only its static resources. */
    private readonly bootstrap: Bootstrap,
    adsConfig: Field,
    private readonly reading: Reading,
  ) {
    if (!adsConfig.isSet) return;
    const transport = this.validate('ApiConfigSource', adsConfig, (bytes, check) =>
      validateApiConfigSource(check.decode(wire.core.ApiConfigSource, bytes), check),
    );
    if (transport.kind === 'REST') {
      throw adsConfig.get('api_type').error('is REST; ADS needs GRPC or DELTA_GRPC');
    }
    this.servers = this.resolve(adsConfig, transport, apiTypeOverride() ?? transport.kind);
    this.ads = new ConfigSource({ kind: 'ads' }, 'ADS', INITIAL_FETCH_TIMEOUT_MS);
  }

  /** Undefined if `field` is not set. */
  read(field: Field): ConfigSource | undefined {
    if (!field.isSet) return undefined;
    const source = this.validate('ConfigSource', field, readConfigSource) ?? this.ads;
    if (!source || (source.transport.kind === 'ads' && !this.ads)) {
      throw field.error('uses ADS, which needs dynamic_resources.ads_config');
    }
    const { transport } = source;
    if ('servers' in transport) this.resolve(field, transport, 'GRPC');
    return source;
  }

  private validate<T>(
    message: string,
    field: Field,
    read: (bytes: Uint8Array, check: Validation) => T,
  ): T {
    const bytes = this.reading.encode(`envoy.config.core.v3.${message}`, field);
    if (bytes instanceof Unreadable) throw bytes.toError();
    const check = new Validation({
      profile: 'envoy',
      features: BOOTSTRAP_FEATURES,
      server: undefined,
      tls: {},
      policies,
      filters: createFilterTable(),
    });
    try {
      const value = check.within(field.path, () => read(bytes, check));
      for (const path of check.skipped) this.reading.skip(path);
      return value;
    } catch (error) {
      throw error instanceof FieldError ? new Unreadable(error.message).toError() : error;
    }
  }

  private resolve(
    field: Field,
    { servers }: ApiTransport,
    apiType: ServerConfig['apiType'],
  ): ServerConfig[] {
    return servers.map(server => {
      const fault = this.bootstrap.envoy?.unreadable.find(
        ({ label, name }) => label === 'Cluster' && 'cluster' in server && name === server.cluster,
      );
      if (fault) throw new Unreadable(fault.problem).toError();
      try {
        return resolveServer(server, apiType, this.bootstrap, BOOTSTRAP_FEATURES);
      } catch (error) {
        throw field.error(`has an unusable server: ${messageOf(error)}`);
      }
    });
  }
}
