import type { Metadata } from '@grpc/grpc-js';
import type { EditableHeaders } from '../routing/header-edits';
import { pairsOf } from '../routing/http2-headers';

const NAME = /^[\da-z_.-]+$/;
const VALUE = /^[ -~]*$/;

/**
 * Reads and edits metadata as the headers that carry it, so a binary value is its base64. What
 * metadata cannot hold is left out, as grpc-js leaves it out of a response.
 */
export class MetadataHeaders implements EditableHeaders {
  constructor(private readonly metadata: Metadata) {}

  get(name: string): string | undefined {
    const values = this.all(name);
    return values.length > 0 ? values.join() : undefined;
  }

  all(name: string): string[] {
    return this.metadata
      .get(name)
      .map(value => (typeof value === 'string' ? value : value.toString('base64')));
  }

  add(name: string, value: string): void {
    if (!NAME.test(name) || !VALUE.test(value)) return;
    this.metadata.add(name, name.endsWith('-bin') ? Buffer.from(value, 'base64') : value);
  }

  set(name: string, value: string): void {
    this.remove(name);
    this.add(name, value);
  }

  remove(name: string): void {
    this.metadata.remove(name);
  }

  removeWhere(isUnwanted: (name: string) => boolean): void {
    for (const name in this.metadata.getMap()) if (isUnwanted(name)) this.metadata.remove(name);
  }

  pairs(): [string, string][] {
    return pairsOf(Object.keys(this.metadata.getMap()), this);
  }
}
