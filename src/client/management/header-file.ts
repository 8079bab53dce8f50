// Moved.
export * from '../../bootstrap/header-file';
