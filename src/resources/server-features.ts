// Moved.
export * from './model/config-source';
