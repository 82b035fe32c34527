#pragma once

namespace tercet::sandbox::agent {

// The disk's table counts sectors of 4 KiB. On a device that has only smaller ones, the kernel has misread it.
void correct_partitions(const char* disk);

}  // namespace tercet::sandbox::agent
